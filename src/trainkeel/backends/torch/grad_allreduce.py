"""Summing gradients over ranks: DistributedDataParallel, and an all-reduce of what it can't take.

DDP gets the parameters that the backward pass will reach on every rank, and is built again when
those change. So its buckets follow from the step alone, and a resume rounds as the run would have.
Each is also sent at the same point on all ranks, so they can share the default communicator with
the model's own collectives, such as SyncBatchNorm's.
"""

import inspect
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.distributed import device
from trainkeel.base.errors import RunError
from trainkeel.base.tree import leaves
from trainkeel.stats import Stats

SMALL_BYTES = 4 * 2**20  # up to here, DDP's overlap saves less than the round trip that it adds
# Small buckets wait for the link's delay many times. A large one starts late.
BUCKETS, LEAST_BYTES, MOST_BYTES = 8, 2**20, 25 * 2**20
_NONE, _DENSE = 0, 255  # kinds of gradient. A sparse one's is its number of sparse axes


def bucket_bytes(params: list[torch.Tensor]) -> int:
    return min(max(sum(param.nbytes for param in params) // BUCKETS, LEAST_BYTES), MOST_BYTES)


class GradientSum:
    """All-reduces the gradients of `params`, and the loss's weight, which has `dtype`."""

    def __init__(self, params: list[torch.Tensor], dtype: torch.dtype) -> None:
        self._params, self._dtype, size = params, dtype, sum(param.nbytes for param in params)
        self._uses_ddp = size > SMALL_BYTES and not any(map(sync.is_sharded, params))
        self._ddp: Any = None
        self._built_for: list[Any] = []
        self._sent_at: list[float] = []

    def forward(self, loss: Callable[[], Stats]) -> Stats:
        """Runs `loss` inside DDP, where torch.compile splits a graph so that buckets overlap."""
        if not self._uses_ddp:
            return loss()
        stats: Stats = {}
        with (ddp := self._ddp or self._build_ddp([])).no_sync():
            ddp(lambda: stats.update(loss()))
        return stats

    def backward(self, total: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Runs the last microbatch's backward pass, and returns the sum of `weight`.

        Leaves the sum in each `grad`, or None if no rank has one. FSDP averages its own.
        """
        reached, rest = self._agree_on_reach(total) if self._uses_ddp else ([], self._params)
        if not reached:
            if total.requires_grad:  # these rows may have reached nothing that is trainable
                total.backward()
            _all_reduce_after_backward(rest, weight)
            return weight
        ddp = self._ddp if _layout(reached) == self._built_for else self._build_ddp(reached)
        ddp.module.weight.grad = None
        ddp.module.weight.backward(weight.reshape(()))
        self._sent_at.clear()
        ddp(lambda: total).backward()
        sync.Ranks.seconds_waiting += time.monotonic() - self._sent_at[-1]
        if rest:
            _all_reduce_after_backward(rest)
        return ddp.module.weight.grad

    def _agree_on_reach(self, total: torch.Tensor) -> tuple[list[Any], list[torch.Tensor]]:
        """Returns the nodes for DDP, and the other parameters that may have a gradient."""
        nodes, params = _dense_accumulators(total), self._params
        reached = [param in nodes and param.requires_grad for param in params]
        frozen = [param.grad is None and not param.requires_grad for param in params]
        flags = torch.tensor([reached, frozen], dtype=torch.uint8, device="cpu")
        with sync.Ranks.waiting():  # on the host, so that nothing waits for the device
            dist.all_reduce(flags, dist.ReduceOp.MIN)
        agreed = list(zip(params, *flags.tolist(), strict=True))
        rest = [param for param, is_reached, is_frozen in agreed if not (is_reached or is_frozen)]
        return [nodes[param] for param, is_reached, _ in agreed if is_reached], rest

    def _build_ddp(self, accumulators: list[Any]) -> Any:
        self._ddp, self._built_for = None, _layout(accumulators)  # frees the old buckets first
        self._ddp = DistributedDataParallel(
            _Parameters([node.variable for node in accumulators], self._dtype),
            init_sync=False,
            bucket_cap_mb=bucket_bytes(self._params) / 2**20,
            find_unused_parameters=True,  # without it, DDP regroups its buckets after one step
            gradient_as_bucket_view=False,  # the next step would overwrite a `grad` that is kept
        )
        self._ddp.register_comm_hook(self._sent_at, _sum_bucket)
        return self._ddp


class _Parameters(nn.Module):
    """What DDP wraps in place of the model, whose names so stay as they are."""

    def __init__(self, params: list[torch.Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        for number, param in enumerate(params):
            self.register_parameter(str(number), param)
        # Its gradient is the loss's weight, which so needs no all-reduce of its own.
        self.weight = nn.Parameter(torch.zeros((), dtype=dtype, device=device()))

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _layout(accumulators: list[Any]) -> list[Any]:
    """DDP has hooks on these nodes, and would scramble a gradient whose strides have changed."""
    return [(node, node.variable.shape, node.variable.stride()) for node in accumulators]


def _sum_bucket(
    sent_at: list[float], bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """DDP's own hook divides by the number of ranks."""
    sent_at.append(time.monotonic())
    summing = dist.all_reduce(bucket.buffer(), async_op=True)
    return summing.get_future().then(lambda done: done.value()[0])


def _dense_accumulators(total: torch.Tensor) -> dict[torch.Tensor, Any]:
    """Returns the node of each parameter that gets one dense gradient, and that DDP can take."""
    nodes, here = _graph([total.grad_fn]), device()
    if any(_may_be_reentrant(node) for node in nodes if isinstance(node, BackwardCFunction)):
        return {}  # its own backward pass can give any parameter a second one
    sparse = _graph(filter(_makes_sparse_gradient, nodes))
    found = {n.variable: n for n in nodes - sparse if type(n).__name__ == "AccumulateGrad"}
    return {
        param: node
        for param, node in found.items()
        if isinstance(param, nn.Parameter) and param.is_floating_point()
        if param.device == here and param.layout == torch.strided
    }


def _graph(outputs: Iterable[Any]) -> set[Any]:
    """Returns these autograd nodes, and all that they pass gradients to."""
    nodes = [node for node in outputs if node is not None]
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return seen


def _may_be_reentrant(node: Any) -> bool:
    """Whether a custom Function calls `backward`, or keeps a layer or a function that could."""
    function = node._forward_cls
    if function.__module__.startswith("torch._"):  # a compiled graph, or a custom operator
        return False
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    kept = (leaf for _, leaf in leaves(vars(node)) if not isinstance(leaf, torch.Tensor))
    return not code or "backward" in code.co_names or any(hasattr(k, "__dict__") for k in kept)


def _makes_sparse_gradient(node: Any) -> bool:
    return getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False)


def _all_reduce_after_backward(params: list[torch.Tensor], *more: torch.Tensor) -> None:
    """Sums the gradients of whole parameters, whichever ranks have one, and `more` in place."""
    agreed = begin_agreement(list(map(_kind, params)))
    whole = [p for p in reversed(params) if not sync.is_sharded(p) and p.layout == torch.strided]
    if sum(param.nbytes for param in whole) > SMALL_BYTES:  # else zeros cost less than a wait
        kinds = dict(zip(params, agreed(), strict=True))
        whole = [param for param in whole if kinds[param] == _DENSE]
    sums = {p: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in whole}
    with sync.Ranks.waiting():
        sync.in_buckets(dist.all_reduce, [*sums.values(), *more])
    for param, kind in zip(params, agreed(), strict=True):
        if kind == _NONE:
            param.grad = None
        elif kind != _DENSE:
            param.grad = _sparse_sum(param, kind)
        elif param in sums:
            param.grad = sums[param]


def begin_agreement(numbers: list[int]) -> Callable[[], list[int]]:
    """Returns a function that waits for the highest of each over the ranks, on the host."""
    order, sync.Ranks.gather_order = sync.Ranks.gather_order, 0
    flags = torch.tensor([order, -order, *numbers], device="cpu")
    agreeing = dist.all_reduce(flags, dist.ReduceOp.MAX, async_op=True)

    def result() -> list[int]:
        with sync.Ranks.waiting():
            agreeing.wait()
        highest, negated_lowest, *agreed = flags.tolist()
        if highest != -negated_lowest:
            raise RunError(
                "ranks ran different members of a ModuleList or ModuleDict, or the loss of some "
                "had no gradient, and FSDP gathers each block on all ranks at once. Run the same "
                "on all, or use cluster.sharding=replicated."
            )
        return agreed

    return result


def _kind(param: torch.Tensor) -> int:
    if (grad := param.grad) is None or not getattr(param, sync.GOT_GRADIENT, True):
        return _NONE
    return grad.sparse_dim() if grad.is_sparse else _DENSE


def _sparse_sum(param: torch.Tensor, axes: int) -> torch.Tensor:
    """Sums on the host, since NCCL has no sum of sparse tensors."""
    if (grad := param.grad) is None:
        indices = torch.empty(axes, 0, dtype=torch.long)
        values = torch.empty(0, *param.shape[axes:], dtype=param.dtype)
        grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
    total = grad.coalesce().cpu()
    dist.all_reduce(total)
    return total.to(param.device)
