"""Keeping ranks' models equal: FSDP, or replicas that add up their gradients.

Replicas don't use DistributedDataParallel. It regroups gradients after its first step, which
changes the rounding of the step after a resume once there are three ranks.
"""

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainkeel.backends.torch.distributed import device

BUCKET_BYTES = 64 * 2**20


class Ranks:
    seconds_waiting = 0.0  # for all instances: the runtime reports it

    def __init__(self, model: nn.Module, params: list[nn.Parameter]) -> None:
        self._model, self._params = model, params
        self._sharded = any(map(is_sharded, params))
        saved = model.state_dict().keys()
        self._buffers = [name for name, _ in model.named_buffers() if name in saved]

    def combine(self, weight: torch.Tensor) -> torch.Tensor:
        """Combines the gradients over all ranks, and returns what they must be divided by."""
        began = time.monotonic()
        grads = [] if self._sharded else [param.grad for param in self._params]
        _in_buckets(dist.all_reduce, [*grads, weight])
        # Batch statistics differ by rank, and a checkpoint holds one copy: rank 0's.
        buffers = [self._model.get_buffer(name) for name in self._buffers]
        _in_buckets(lambda flat: dist.broadcast(flat, src=0), buffers)
        Ranks.seconds_waiting += time.monotonic() - began
        return weight / dist.get_world_size() if self._sharded else weight  # FSDP has averaged


def shard(model: nn.Module) -> None:
    """Each member of a ModuleList is gathered on its own, and the rest of the model as one."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    for block in [*dict.fromkeys(_blocks(model)), model]:
        fully_shard(block, mesh=_mesh(), reshard_after_forward=True)


def shard_tensor(whole: torch.Tensor, like: Any = None) -> torch.Tensor:
    """This rank's part of a tensor that every rank has, placed as `like` or as FSDP would."""
    from torch.distributed.tensor import Shard, distribute_tensor

    where = (_mesh(), [Shard(0)]) if like is None else (like.device_mesh, like.placements)
    return distribute_tensor(whole, *where, src_data_rank=None)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


@functools.cache
def _mesh() -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device().type, (dist.get_world_size(),))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and not is_container:
            if next(child.parameters(), None) is not None:
                yield child
        else:
            yield from _blocks(child)


@torch.no_grad()
def _in_buckets(collective: Any, tensors: list[Any]) -> None:
    buckets: list[list[torch.Tensor]] = []
    size = 0
    for tensor in sorted(tensors, key=lambda t: str(t.dtype)):
        if not buckets or size >= BUCKET_BYTES or tensor.dtype != buckets[-1][0].dtype:
            buckets.append([])
            size = 0
        buckets[-1].append(tensor)
        size += tensor.nbytes
    for bucket in buckets:
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
