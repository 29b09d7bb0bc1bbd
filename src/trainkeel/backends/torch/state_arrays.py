"""Reading and replacing the tensors of a state, and the model's weights by name."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.distributed import device
from trainkeel.backends.torch.state import TENSOR, load_module, skeleton_children, take_apart
from trainkeel.backends.torch.to_device import from_numpy
from trainkeel.base import wire
from trainkeel.base.arrays import to_numpy
from trainkeel.base.attributes import SMALL_ARRAY_BYTES
from trainkeel.base.tree import map_leaves
from trainkeel.engine.runtime import StateArrays
from trainkeel.task import State

log = logging.getLogger(__name__)

_PACKED = ".msgpack"  # ends the name of extra state that is no tensor, and is exported as bytes
# The names of torch.nn.utils.weight_norm, which its successor loads too.
_OLDER_NAMES = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


class TorchArrays(StateArrays):
    safetensors_tag = "pt"

    def __init__(self, mesh: Any) -> None:
        self._mesh, self._device = mesh, device()
        self._may_be_infinite: list[str] = []

    def allow_infinities_of(self, state: State) -> None:
        """A tensor that starts with one, such as a mask or the lowest loss so far, may keep it."""
        self._may_be_infinite = []
        self._may_be_infinite = self.non_finite(state)

    def parameters(self, state: State) -> dict[str, Any]:
        """A tied weight appears once, under its first name."""
        unique: dict[int, tuple[str, Any]] = {}
        entries = state["model"].state_dict(keep_vars=True)
        for name, tensor in entries.items():
            if isinstance(tensor, torch.Tensor):
                unique.setdefault(id(tensor), (name, tensor.detach()))
        return dict(unique.values())

    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in self.parameters(state).items():
            yield name, to_numpy(sync.whole(tensor).to_dense())
        for name, value in state["model"].state_dict().items():
            if not isinstance(value, torch.Tensor):
                try:
                    content = wire.encode(map_leaves(_pack, value))
                    yield name + _PACKED, np.frombuffer(content, np.uint8)
                except TypeError as error:
                    log.warning(f"{name} is left out of the exported weights: {error}.")

    def weight_aliases(self, state: State) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        entries, sharing = state["model"].state_dict(keep_vars=True), defaultdict(list)
        for name, value in entries.items():
            if isinstance(value, torch.Tensor):
                sharing[_memory(value)].append(name)
            else:
                found[name + _PACKED] = []
        for name in self.parameters(state):
            names = sharing.get(_memory(entries[name]), [])
            found[name] = [other for other in names if other != name]
            for new, old in _OLDER_NAMES.items():
                found[name] += [k.removesuffix(new) + old for k in names if k.endswith(new)]
        return found

    def load_weights(self, state: State, weights: Mapping[str, Any]) -> State:
        """Goes through load_state_dict, since a state_dict may hold copies, as of extra state."""
        entries, tied = state["model"].state_dict(keep_vars=True), defaultdict(list)
        for name, value in entries.items():
            tied[id(value)].append(name)
        own = dict(entries)
        for name, value in weights.items():
            if name.endswith(_PACKED):
                packed = wire.decode(value.tobytes())
                entries[name.removesuffix(_PACKED)] = map_leaves(_unpack, packed, skeleton_children)
            else:
                entries.update(dict.fromkeys(tied[id(own[name])], _placed(value, own[name])))
        load_module(state["model"], entries)
        return state

    @contextmanager
    def using_weights(self, state: State, weights: Mapping[str, Any]) -> Iterator[State]:
        own = {name: t.clone() for name, t in self.parameters(state).items() if name in weights}
        try:
            yield self.load_weights(state, weights)
        finally:
            self.load_weights(state, own)

    def non_finite(self, state: State) -> list[str]:
        tensors = {name: sync.local(t) for name, t in take_apart(state)[0].items()}
        floats = {k: t for k, t in tensors.items() if t.is_floating_point() or t.is_complex()}
        # A sum reads the tensor once and allocates nothing. It can overflow, hence the second look.
        sums = [_computable(t).sum().to(self._device) for t in floats.values()]
        finite = torch.stack(sums).isfinite().tolist() if sums else []  # one wait for the device

        def is_bad(name: str) -> bool:
            values = _computable(floats[name])
            return (values.isnan() if name in self._may_be_infinite else ~values.isfinite()).any()

        return [name for name, ok in zip(floats, finite, strict=True) if not ok and is_bad(name)]

    def replica_checksums(self, state: State) -> dict[str, Any]:
        tensors, skeleton = take_apart(state)
        sums = sync.checksums(tensors)
        with suppress(TypeError):  # the store says what can't be saved
            sums = {key: wire.digest(entry) for key, entry in skeleton.items()} | sums
        return sums

    def pack_array(self, array: torch.Tensor, parameter: Any) -> dict[str, Any]:
        sharded = sync.is_sharded(array)
        packed = {
            "shape": tuple(array.shape),
            "dtype": str(array.dtype).removeprefix("torch."),
            "on_cpu": array.device != self._device,
            "sharded": sharded,
            # Such an array follows its parameter if the run continues with another sharding.
            "as_parameter": parameter is not None
            and (parameter.shape, sync.is_sharded(parameter)) == (array.shape, sharded),
        }
        small = not sharded and array.nbytes <= SMALL_ARRAY_BYTES
        return packed | {"values": to_numpy(array)} if small else packed

    def unpack_array(self, packed: dict[str, Any], parameter: Any) -> torch.Tensor:
        device = "cpu" if packed["on_cpu"] else self._device
        array = torch.empty(packed["shape"], dtype=getattr(torch, packed["dtype"]), device=device)
        sharded = sync.is_sharded(parameter) if packed["as_parameter"] else packed["sharded"]
        if sharded and self._mesh is not None:
            array = sync.shard(array, self._mesh)
        return array.copy_(_placed(packed["values"], array)) if "values" in packed else array


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16() if tensor.itemsize == 1 else tensor  # 8-bit floats have few kernels


def _placed(value: Any, like: torch.Tensor) -> torch.Tensor:
    """Returns a tensor that can be copied into `like`."""
    value = from_numpy(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value
    return value.to_sparse(like.sparse_dim()) if like.is_sparse else sync.placed_like(value, like)


def _memory(tensor: torch.Tensor) -> Any:
    """Returns a key that tied weights share, as one parameter or as two with the same data."""
    if sync.is_sharded(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _pack(_: Any, leaf: Any) -> Any:
    return {TENSOR: to_numpy(leaf)} if isinstance(leaf, torch.Tensor) else leaf


def _unpack(_: Any, leaf: Any) -> Any:
    return from_numpy(leaf[TENSOR]) if isinstance(leaf, dict) else leaf
