"""Summing gradients over ranks, by all-reduces of buckets that overlap with the backward pass.

DistributedDataParallel does the same, but regroups its buckets after the first step. With three
ranks or more that changes the rounding of the step after a resume. These buckets follow only from
the parameters' order and sizes, and from which are trainable.
"""

import functools
import time
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.distributed import COLLECTIVE_TIMEOUT, device
from trainkeel.base.errors import RunError

# Small buckets wait for the link's delay many times. A large one starts late.
BUCKETS, LEAST_BYTES, MOST_BYTES = 8, 2**20, 25 * 2**20
_NONE, _DENSE = 0, 255  # kinds of gradient. A sparse one's is its number of sparse axes


class Buckets:
    """The parameters whose gradients are expected to be dense and whole, last first."""

    def __init__(self, params: list[torch.Tensor], model: nn.Module) -> None:
        self.params, self.any_sharded = params, any(map(sync.is_sharded, params))
        sparse, here = sync.sparse_weights(model), device()
        whole = (p for p in reversed(params) if not sync.is_sharded(p) and p.device == here)
        self.members = [p for p in whole if p.layout == torch.strided and p not in sparse]
        self.are_small = sum(param.nbytes for param in self.members) <= LEAST_BYTES
        self.of = functools.lru_cache(maxsize=1)(self._of)

    def _of(self, chosen: tuple[bool, ...]) -> list[list[torch.Tensor]]:
        params = [param for param, taken in zip(self.members, chosen, strict=True) if taken]
        most = min(max(sum(param.nbytes for param in params) // BUCKETS, LEAST_BYTES), MOST_BYTES)
        return sync.tensor_buckets(params, most)


class GradientSum:
    """All-reduces one step's gradients. Make it before the forward pass, to overlap with that."""

    def __init__(self, buckets: Buckets) -> None:
        self._all = buckets
        self._sent: list[tuple[torch.Tensor, Any]] = []  # each bucket's values, and its work
        self._had_gradient: set[torch.Tensor] = set()
        # Ranks must make the same buckets, even if they have frozen different parameters.
        chosen = [buckets.are_small or param.requires_grad for param in buckets.members]
        self._chosen = torch.tensor(chosen, dtype=torch.uint8, device="cpu")
        self._choosing = None
        if not buckets.are_small:
            self._choosing = dist.all_reduce(self._chosen, dist.ReduceOp.MIN, async_op=True)

    def backward(self, total: torch.Tensor) -> None:
        """For the last microbatch. A bucket is sent once it and all before it are complete."""
        if not self._overlaps:
            total.backward()
            return
        reached = _reached(total)
        awaited = [
            {p for p in bucket if p.requires_grad and (reached is None or p in reached)}
            for bucket in self._buckets[:-1]  # the last is sent with the weight
        ]

        def arrived(waiting: set[torch.Tensor], param: torch.Tensor) -> None:
            waiting.discard(param)
            while len(self._sent) < len(awaited) and not awaited[len(self._sent)]:
                self._send_next()

        with ExitStack() as hooks:
            for waiting in awaited:
                hook = functools.partial(arrived, waiting)
                for param in waiting:
                    hooks.enter_context(param.register_post_accumulate_grad_hook(hook))
            total.backward()

    def finish(self, weight: torch.Tensor) -> torch.Tensor:
        """Leaves the sum in each `grad`, or None if no rank has one, and returns that of `weight`.

        FSDP has averaged its own gradients already.
        """
        buckets, began = self._buckets, time.monotonic()
        has_weight = bool(buckets) and buckets[-1][0].dtype == weight.dtype
        while len(self._sent) < len(buckets):
            is_last = len(self._sent) == len(buckets) - 1
            self._send_next(*[weight] if has_weight and is_last else [])
        summing = None if has_weight else dist.all_reduce(weight, async_op=True)
        in_buckets = self._sum_the_rest()
        for bucket, (flat, work) in zip(buckets, self._sent, strict=True):
            work.wait()
            sizes = [param.numel() for param in bucket]
            for param, part in zip(bucket, flat[: sum(sizes)].split(sizes), strict=True):
                if param in in_buckets:
                    _add_gradient(param, part.view(param.shape))
        if summing:
            summing.wait()
        sync.Ranks.seconds_waiting += time.monotonic() - began
        return self._sent[-1][0][-1].clone() if has_weight else weight

    @functools.cached_property
    def _buckets(self) -> list[list[torch.Tensor]]:
        if self._choosing:
            began = time.monotonic()
            self._choosing.wait()
            sync.Ranks.seconds_waiting += time.monotonic() - began
        return self._all.of(tuple(self._chosen.tolist()))

    @property
    def _overlaps(self) -> bool:
        return len(self._buckets) > 1 and not (self._all.are_small or self._all.any_sharded)

    @torch.no_grad()
    def _send_next(self, *more: torch.Tensor) -> None:
        """It takes the gradients away, so that one which arrives later is seen and summed too."""
        parts = []
        for param in self._buckets[len(self._sent)]:
            if param.grad is None or param.grad.is_sparse:
                parts.append(param.new_zeros(param.numel()))
            else:
                parts.append(param.grad.reshape(-1))
                self._had_gradient.add(param)
                param.grad = None
        flat = torch.cat([*parts, *(value.view(1) for value in more)])
        group = _own_group() if self._overlaps else None
        self._sent.append((flat, dist.all_reduce(flat, group=group, async_op=True)))

    def _sum_the_rest(self) -> set[torch.Tensor]:
        """Sums gradients that no bucket took. Returns the parameters that some rank's took."""
        params = self._all.params
        order, sync.Ranks.gather_order = sync.Ranks.gather_order, 0
        # The host knows which gradients exist, so agreeing on that doesn't wait for a device.
        taken = [param in self._had_gradient for param in params]
        seen = torch.tensor([order, -order, *taken, *map(_kind, params)], device="cpu")
        dist.all_reduce(seen, dist.ReduceOp.MAX)
        highest, negated_lowest, *flags = seen.tolist()
        if highest != -negated_lowest:
            raise RunError(
                "ranks ran different members of a ModuleList or ModuleDict, and FSDP gathers each "
                "on all ranks at once. Run the same on all, or use cluster.sharding=replicated."
            )
        dense = []
        for param, kind in zip(params, flags[len(params) :], strict=True):
            if kind == _NONE:
                param.grad = None
            elif kind != _DENSE:
                param.grad = _sparse_sum(param, kind)
            elif not sync.is_sharded(param):
                grad = param.grad
                param.grad = torch.zeros_like(param) if grad is None else grad.to_dense()
                dense.append(param.grad)
        sync.in_buckets(dist.all_reduce, dense)
        return {param for param, flag in zip(params, flags, strict=False) if flag}


@functools.cache
def _own_group() -> Any:
    """A bucket may precede a collective of SyncBatchNorm on one rank, and follow it on another."""
    return dist.new_group(timeout=COLLECTIVE_TIMEOUT)


def _reached(total: torch.Tensor) -> set[torch.Tensor] | None:
    """Returns the parameters that will get a gradient, so that no bucket waits for another.

    Returns None if the graph doesn't show them all, as with a reentrant checkpoint.
    """
    nodes: list[Any] = [total.grad_fn] if total.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    if any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes):
        return None
    return {node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"}


def _add_gradient(param: torch.Tensor, summed: torch.Tensor) -> None:
    if not param.is_contiguous():  # fused optimizers take it to be laid out as the parameter is
        summed = torch.empty_like(param).copy_(summed)
    param.grad = summed if param.grad is None else summed.add_(param.grad)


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
