"""Reading and replacing the tensors of a state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from trainkeel.backends.torch import distributed, sync
from trainkeel.backends.torch import weights as named
from trainkeel.backends.torch.distributed import device
from trainkeel.backends.torch.state import take_apart
from trainkeel.base import wire
from trainkeel.base.arrays import to_numpy
from trainkeel.base.attributes import SMALL_ARRAY_BYTES
from trainkeel.engine.runtime import StateArrays
from trainkeel.task import State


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
        return named.tensors(state["model"])

    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        return named.export(state["model"])

    def weight_aliases(self, state: State) -> dict[str, list[str]]:
        return named.aliases(state["model"])

    def load_weights(self, state: State, weights: Mapping[str, Any]) -> State:
        named.load(state["model"], weights)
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
        flags = [_computable(t).sum().isfinite().to(self._device) for t in floats.values()]
        finite = torch.stack(flags).tolist() if flags else []  # one wait for the device
        suspects = {
            k: _computable(floats[k]) for k, ok in zip(floats, finite, strict=True) if not ok
        }
        return [
            name
            for name, t in suspects.items()
            if (t.isnan() if name in self._may_be_infinite else ~t.isfinite()).any()
        ]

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
            array = distributed.shard_on(self._mesh, array)
        return array.copy_(named.placed(packed["values"], array)) if "values" in packed else array


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16() if tensor.itemsize == 1 else tensor  # 8-bit floats have few kernels
