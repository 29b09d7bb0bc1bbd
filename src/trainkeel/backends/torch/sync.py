"""Tensors across ranks: shards, broadcasts, and checksums that show when replicas drift."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from trainkeel.cluster.placement import AXES

BUCKET_BYTES = 64 * 2**20
# FSDP gives an unused parameter zeros. sharding.py keeps this attribute of it, to tell them apart.
GOT_GRADIENT = "got_gradient"


class Ranks:
    """What the process's collectives have in common."""

    seconds_waiting = 0.0  # the runtime reports it
    on_gathered_gradient: Any = None  # called with a sharded parameter and this rank's gradient
    gather_order = 0  # a hash of the order in which FSDP has gathered units since the last update

    @classmethod
    def note_gather(cls, number: int) -> None:
        cls.gather_order = (cls.gather_order * 1_000_003 + number) % 2**61

    @classmethod
    @contextmanager
    def waiting(cls) -> Iterator[None]:
        began = time.monotonic()
        yield
        cls.seconds_waiting += time.monotonic() - began

    @classmethod
    def broadcast(cls, tensors: Iterable[torch.Tensor]) -> None:
        """Gives all ranks the values of rank 0, in place. Sharded tensors are left as they are."""
        dense = [unexpanded(t) for t in tensors if not is_sharded(t) and t.layout == torch.strided]
        with cls.waiting():
            in_buckets(lambda flat: dist.broadcast(flat.view(torch.uint8), src=0), dense)


def checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Returns one for each tensor that has replicas. All ranks must call it."""
    sums: dict[str, Any] = {name: checksum(t) for name, t in tensors.items() if not is_sharded(t)}
    meshes = {name: getattr(t, "device_mesh", None) for name, t in tensors.items()}
    if names := [name for name, mesh in meshes.items() if mesh and mesh.mesh_dim_names == AXES]:
        group = tensors[names[0]].device_mesh.get_group(AXES[1])
        own = torch.tensor([int(checksum(local(tensors[k]))[:15], 16) for k in names], device="cpu")
        shards = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(shards, own, group)
        sums |= dict(zip(names, map(str, torch.stack(shards, 1).tolist()), strict=True))
    return sums


def checksum(tensor: torch.Tensor) -> str:
    """Hashes the bits. A device reduces them first, so that little is copied to the host."""
    data = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8) if tensor.numel() else None
    if data is not None and data.device.type != "cpu":
        data = fold(data).cpu()
    # After `numpy()`, the tensor could never be resized again.
    return xxhash.xxh3_128_hexdigest(b"" if data is None else np.from_dlpack(data).data)


def fold(data: torch.Tensor, columns: int = 4096) -> torch.Tensor:
    """Reads bytes as a table of integers, and returns the exact sum of each row and column."""
    whole_rows = len(data) // (4 * columns) * 4 * columns
    parts = [data[whole_rows:]]
    for chunk in data[:whole_rows].split(BUCKET_BYTES) if whole_rows else ():
        table = chunk.clone().view(torch.int32).view(-1, columns)  # a copy is aligned
        parts += [table.sum(axis).view(torch.uint8) for axis in (0, 1)]
    return torch.cat(parts)


def shard(whole: torch.Tensor, mesh: Any, placements: Any = None) -> torch.Tensor:
    """Returns this rank's part of a tensor that all have, by default placed as FSDP would."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = placements or [Replicate(), Shard(0)][-mesh.ndim :]
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def placed_like(value: torch.Tensor, like: Any) -> torch.Tensor:
    """Returns `value` sharded if `like` is, and else whole."""
    if not is_sharded(like):
        return whole(value)
    return value if is_sharded(value) else shard(value, like.device_mesh, like.placements)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """Gathers a sharded tensor, so all ranks must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view that can be written to, without the repeats that `expand` makes."""
    if tensor.layout != torch.strided or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def make_room(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Lets an expanded or resized `tensor` take `value`, and returns what to copy into it."""
    if tensor.shape == value.shape:
        if (view := unexpanded(tensor)).shape == tensor.shape:
            return value
        part = value[tuple(map(slice, view.shape))]
        if torch.equal(part.expand_as(value), value):
            view.detach().copy_(part)
            return tensor  # a copy onto itself does nothing
    tensor.data = tensor.new_empty(value.shape)
    return value


def buckets(items: Iterable[Any], size: int, kind: Callable, nbytes: Callable) -> list[list[Any]]:
    """Groups items of one kind, in order. A group is closed once it has `size` bytes."""
    full, filling, sizes = [], defaultdict(list), defaultdict[Any, int](int)
    for item in items:
        filling[key := kind(item)].append(item)
        sizes[key] += nbytes(item)
        if sizes[key] >= size:
            full.append(filling.pop(key))
            del sizes[key]
    return [*full, *filling.values()]


@torch.no_grad()
def in_buckets(collective: Any, tensors: list[Any]) -> None:
    """Applies an in-place collective to all tensors, in few calls."""
    filled = (tensor for tensor in tensors if tensor.numel())
    for bucket in buckets(filled, BUCKET_BYTES, lambda t: (t.device, t.dtype), lambda t: t.nbytes):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
