"""Keeping ranks equal: one start, one sum of gradients, and checksums that show a drift.

Replicas don't use DistributedDataParallel. It regroups gradients after its first step, which
changes the rounding of the step after a resume once there are three ranks.
"""

import functools
import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from trainkeel.backends.torch.distributed import device
from trainkeel.base.errors import RunError

BUCKET_BYTES = 64 * 2**20
# FSDP gives an unused parameter zeros. sharding.py keeps this attribute of it, to tell them apart.
GOT_GRADIENT = "got_gradient"
_NONE, _DENSE = 0, 255  # kinds of gradient. A sparse one's is its number of sparse axes


class Ranks:
    """The process's sums over ranks."""

    seconds_waiting = 0.0  # the runtime reports it
    _route = 0  # a hash of the order in which FSDP has gathered units

    @classmethod
    def note_gathering(cls, unit: int) -> None:
        cls._route = (cls._route * 1_000_003 + unit + 1) % 2**61

    @classmethod
    def combine(cls, params: list[torch.Tensor], weight: torch.Tensor) -> None:
        """Sums the gradients and `weight` over all ranks, in place. FSDP has averaged its own."""
        began = time.monotonic()
        # The host knows which gradients exist, so agreeing on that doesn't wait for a device.
        seen = torch.tensor([cls._route, -cls._route, *map(_kind, params)], device="cpu")
        dist.all_reduce(seen, dist.ReduceOp.MAX)
        highest, negated_lowest, *kinds = seen.tolist()
        cls._route = 0
        if highest != -negated_lowest:
            raise RunError(
                "ranks ran different members of a ModuleList or ModuleDict, and FSDP gathers each "
                "on all ranks at once. Run the same on all, or use cluster.sharding=replicated."
            )
        dense = []
        for param, kind in zip(params, kinds, strict=True):
            if kind == _NONE:
                param.grad = None
            elif kind != _DENSE:
                param.grad = _sparse_sum(param, kind)
            elif not is_sharded(param):
                grad = param.grad
                param.grad = torch.zeros_like(param) if grad is None else grad.to_dense()
                dense.append(param.grad)
        _in_buckets(dist.all_reduce, [*dense, weight])
        cls.seconds_waiting += time.monotonic() - began

    @classmethod
    def broadcast(cls, tensors: Iterable[torch.Tensor]) -> None:
        """Gives all ranks the values of rank 0, in place. Sharded tensors are left as they are."""
        began = time.monotonic()
        dense = [stored(t) for t in tensors if not is_sharded(t) and t.layout == torch.strided]
        _in_buckets(lambda flat: dist.broadcast(flat.view(torch.uint8), src=0), dense)
        cls.seconds_waiting += time.monotonic() - began


def checksum(tensor: torch.Tensor) -> str:
    """Of its bits. A device reduces them first, so that little is copied to the host."""
    data = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8) if tensor.numel() else None
    if data is not None and data.device.type != "cpu":
        data = fold(data).cpu()
    return xxhash.xxh3_128_hexdigest(b"" if data is None else data.numpy().data)


def fold(data: torch.Tensor, columns: int = 4096) -> torch.Tensor:
    """Bytes as integers in a table, reduced to the exact sum of each row and of each column."""
    whole_rows = len(data) // (4 * columns) * 4 * columns
    parts = [data[whole_rows:]]
    for chunk in data[:whole_rows].split(BUCKET_BYTES) if whole_rows else ():
        table = chunk.clone().view(torch.int32).view(-1, columns)  # a copy is aligned
        parts += [table.sum(axis).view(torch.uint8) for axis in (0, 1)]
    return torch.cat(parts)


def shard_tensor(whole: torch.Tensor, like: Any = None) -> torch.Tensor:
    """This rank's part of a tensor that every rank has, placed as `like` or as FSDP would."""
    from torch.distributed.tensor import Shard, distribute_tensor

    where = (mesh(), [Shard(0)]) if like is None else (like.device_mesh, like.placements)
    return distribute_tensor(whole, *where, src_data_rank=None)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """All ranks must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """A view that can be written to: without the repeats that `expand` makes."""
    if tensor.layout != torch.strided or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@functools.cache
def mesh() -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device().type, (dist.get_world_size(),))


def _kind(param: torch.Tensor) -> int:
    if (grad := param.grad) is None or not getattr(param, GOT_GRADIENT, True):
        return _NONE
    return grad.sparse_dim() if grad.is_sparse else _DENSE


def _sparse_sum(param: torch.Tensor, axes: int) -> torch.Tensor:
    """On the host, since NCCL has no sum of sparse tensors."""
    if (grad := param.grad) is None:
        indices = torch.empty(axes, 0, dtype=torch.long)
        values = torch.empty(0, *param.shape[axes:], dtype=param.dtype)
        grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
    total = grad.coalesce().cpu()
    dist.all_reduce(total)
    return total.to(param.device)


@torch.no_grad()
def _in_buckets(collective: Any, tensors: list[Any]) -> None:
    def kind(tensor: torch.Tensor) -> tuple[str, str]:
        return tensor.device.type, str(tensor.dtype)

    buckets: list[list[torch.Tensor]] = []
    size = 0
    for tensor in sorted((t for t in tensors if t.numel()), key=kind):
        last = buckets[-1][0] if buckets else None
        if (
            last is None
            or size >= BUCKET_BYTES
            or (tensor.dtype, tensor.device) != (last.dtype, last.device)
        ):
            buckets.append([])
            size = 0
        buckets[-1].append(tensor)
        size += tensor.nbytes
    for bucket in buckets:
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
