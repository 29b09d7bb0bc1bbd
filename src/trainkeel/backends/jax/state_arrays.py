"""Reading and replacing a state's arrays, and noticing values that JAX would narrow."""

import logging
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainkeel.backends.jax.arrays import as_numbers, checksums, copy_to, finite_sums, is_key, named
from trainkeel.backends.jax.shardings import Shardings
from trainkeel.base.attributes import SMALL_ARRAY_BYTES
from trainkeel.base.errors import UsageError, listed
from trainkeel.cluster.peers import Peers
from trainkeel.cluster.shards import fetch
from trainkeel.data.source import Batch
from trainkeel.engine.runtime import StateArrays
from trainkeel.task import State

log = logging.getLogger(__name__)


class JaxArrays(StateArrays):
    safetensors_tag = "flax"

    def __init__(self, peers: Peers, shardings: Shardings) -> None:
        self.peers, self.shardings = peers, shardings
        self.gather = jax.jit(lambda array: array, out_shardings=shardings.replicated)
        self._finite_sums = jax.jit(finite_sums, out_shardings=shardings.replicated)

    def parameters(self, state: State) -> dict[str, Any]:
        return named(state["model"])

    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        for name, array in self.parameters(state).items():
            whole = array if array.is_fully_replicated else self.gather(array)
            yield name, fetch(as_numbers(whole), self.peers, name)

    def load_weights(self, state: State, weights: Mapping[str, Any]) -> State:
        arrays = self.parameters(state)
        for name, value in cast_weights(weights, arrays):
            arrays[name] = copy_to(arrays[name].sharding, value)
        return state | {"model": jax.tree.structure(state["model"]).unflatten(arrays.values())}

    def non_finite(self, state: State) -> list[str]:
        arrays = {k: v for k, v in named(state).items() if jnp.issubdtype(v.dtype, jnp.inexact)}
        # A sum is several times quicker than `all`. It can overflow, hence the second look.
        sums = fetch(self._finite_sums(list(arrays.values())), self.peers, "finite")
        suspects = (name for name, finite in zip(arrays, sums, strict=True) if not finite)
        return [name for name in suspects if not jnp.isfinite(arrays[name]).all()]

    def replica_checksums(self, state: State) -> dict[str, Any]:
        copies = {
            name: array.addressable_data(0)
            for name, array in named(state).items()
            if array.is_fully_replicated and not array.is_fully_addressable
        }
        return dict(zip(copies, np.asarray(checksums([*copies.values()])).tolist(), strict=True))

    def pack_array(self, array: jax.Array, parameter: Any) -> dict[str, Any]:
        packed = {"shape": array.shape, "dtype": str(array.dtype)}
        if is_key(array):
            values = fetch(jax.random.key_data(array), self.peers, "a hook's key")
            return {"values": values, "key": str(jax.random.key_impl(array))}
        small, alone = array.nbytes <= SMALL_ARRAY_BYTES, self.peers.size == 1
        if array.is_fully_addressable and (small or not alone):  # Orbax takes no rank's own array
            return {"values": np.asarray(array)}
        return packed | {"sharded": not array.is_fully_replicated}

    def unpack_array(self, packed: dict[str, Any], parameter: Any) -> jax.Array:
        if "key" in packed:
            return jax.random.wrap_key_data(packed["values"], impl=packed["key"])
        if "values" in packed:
            return jnp.asarray(packed["values"])
        on = self.shardings
        sharding = on.of(packed["shape"]) if packed["sharded"] else on.replicated
        return jnp.zeros(packed["shape"], packed["dtype"], device=sharding)


def check_batch(batch: Batch, kept: Collection[str]) -> None:
    """JAX gives a step 64-bit fields in 32 bits. That is harmless for integers that fit."""
    for name, array in batch.items():
        if array.dtype.itemsize < 8:
            continue
        if (narrow := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
            continue
        if name in kept:
            raise UsageError(
                f"data.keep_dtypes keeps {name} in {array.dtype}, but JAX would make it {narrow}. "
                "Add ++backend.x64=true."
            )
        if array.dtype.kind in "iu" and (wrapped := array.astype(narrow) != array).any():
            raise UsageError(
                f"The data's {name} holds {array[wrapped][0]}, which doesn't fit JAX's {narrow}. "
                "Add ++backend.x64=true, or leave that field out."
            )


def cast_weights(weights: Mapping[str, Any], model: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """`weights` in the model's types, one at a time, with a warning if that changes a value."""
    changed = []
    for name, value in weights.items():
        dtype = model[name].dtype
        with warnings.catch_warnings(action="ignore"):  # NumPy's don't name the array
            new = value.astype(dtype, copy=False)
            if (
                value.dtype != dtype
                and ((new.astype(value.dtype) != value) & (value == value)).any()
            ):
                changed.append(f"{name} ({value.dtype} to {dtype})")
        yield name, new
    if changed:
        log.warning(
            f"Weights lose precision in the model's types: {listed(changed)}. To keep them as "
            "they are, give the model their types. 64 bits also need ++backend.x64=true."
        )
