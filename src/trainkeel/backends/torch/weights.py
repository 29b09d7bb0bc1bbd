"""A model's weights by name, and arrays on their way between NumPy and torch."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from trainkeel.backends.torch import sync
from trainkeel.base import wire
from trainkeel.base.arrays import to_numpy
from trainkeel.base.tree import children, map_leaves

log = logging.getLogger(__name__)

_PACKED = ".msgpack"  # ends the name of extra state that is no tensor, and is exported as bytes
_TENSOR = "__tensor__"
# The names of torch.nn.utils.weight_norm, which its successor loads too.
_OLDER_NAMES = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """A tied weight appears once, under its first name."""
    unique: dict[int, tuple[str, Any]] = {}
    entries = model.state_dict(keep_vars=True)
    for name, tensor in entries.items():
        if isinstance(tensor, torch.Tensor):
            unique.setdefault(id(tensor), (name, tensor.detach()))
    return dict(unique.values())


def export(model: nn.Module) -> Iterator[tuple[str, np.ndarray]]:
    for name, tensor in tensors(model).items():
        yield name, to_numpy(sync.whole(tensor).to_dense())
    for name, value in model.state_dict().items():
        if not isinstance(value, torch.Tensor):
            try:
                yield name + _PACKED, np.frombuffer(wire.encode(map_leaves(_pack, value)), np.uint8)
            except TypeError as error:
                log.warning(f"{name} is left out of the exported weights: {error}.")


def aliases(model: nn.Module) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    entries, sharing = model.state_dict(keep_vars=True), defaultdict(list)
    for name, value in entries.items():
        if isinstance(value, torch.Tensor):
            sharing[_memory(value)].append(name)
        else:
            found[name + _PACKED] = []
    for name in tensors(model):
        names = sharing.get(_memory(entries[name]), [])
        found[name] = [other for other in names if other != name]
        for new, old in _OLDER_NAMES.items():
            found[name] += [other.removesuffix(new) + old for other in names if other.endswith(new)]
    return found


def load(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Through load_state_dict, since a state_dict may hold copies, as of extra state."""
    entries = model.state_dict(keep_vars=True)
    names = defaultdict(list)
    for name, value in entries.items():
        names[id(value) if isinstance(value, torch.Tensor) else name].append(name)
    targets = dict(entries)
    for name, value in weights.items():
        if name.endswith(_PACKED):
            packed = wire.decode(value.tobytes())
            entries[name.removesuffix(_PACKED)] = map_leaves(_unpack, packed, _packed_children)
        else:
            entries.update(dict.fromkeys(names[id(targets[name])], placed(value, targets[name])))
    model.load_state_dict(entries)


def placed(value: Any, like: torch.Tensor) -> torch.Tensor:
    """A tensor that can be copied into `like`."""
    value = from_numpy(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value
    if sync.is_sharded(like) and not sync.is_sharded(value):
        return sync.shard_tensor(value, like=like)
    return value.to_sparse(like.sparse_dim()) if like.is_sparse else value


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """In the same type. It shares the array's memory where torch can."""
    if array.dtype.isbuiltin == 2:  # bfloat16 or an 8-bit float, which NumPy knows as an extension
        if not isinstance(dtype := getattr(torch, array.dtype.name, None), torch.dtype):
            return from_numpy(array.astype(np.float32))
        return from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    try:
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    except ValueError:  # another byte order, or a negative stride
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _memory(tensor: torch.Tensor) -> Any:
    """Equal for weights that are tied, as one parameter or as two with the same data."""
    if sync.is_sharded(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _pack(_: Any, leaf: Any) -> Any:
    return {_TENSOR: to_numpy(leaf)} if isinstance(leaf, torch.Tensor) else leaf


def _unpack(_: Any, leaf: Any) -> Any:
    return from_numpy(leaf[_TENSOR]) if isinstance(leaf, dict) else leaf


def _packed_children(value: Any) -> Any:
    return None if isinstance(value, dict) and _TENSOR in value else children(value)
