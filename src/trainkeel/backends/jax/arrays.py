"""Trees of JAX arrays: naming, copying, checking and replacing them, with nothing narrowed."""

import logging
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainkeel.backends.jax.shardings import Shardings
from trainkeel.base.attributes import SMALL_ARRAY_BYTES
from trainkeel.base.errors import RunError, UsageError, listed
from trainkeel.cluster.merging import fetch
from trainkeel.cluster.peers import Peers
from trainkeel.data.source import Batch
from trainkeel.engine.runtime import StateArrays
from trainkeel.task import State

log = logging.getLogger(__name__)


def named(tree: Any) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(tree)
    return by_name((path_name(path), leaf) for path, leaf in paths)


def path_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A key with a dot in it can spell the same name as a nested one."""
    pairs = list(pairs)
    if len(found := dict(pairs)) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise UsageError(f"Two arrays are both named {name}. Rename the one with a dot in its key.")
    return found


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_inexact(array: Any) -> bool:
    return not is_key(array) and jnp.issubdtype(array.dtype, jnp.inexact)


def as_numbers(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if is_key(array) else array


def from_numbers(numbers: jax.Array, like: Any) -> jax.Array:
    """Undoes `as_numbers(like)`. `like` may have only a dtype."""
    if not is_key(like):
        return numbers
    impl = jax.random.key_impl(jnp.zeros((), like.dtype))
    return jax.random.wrap_key_data(numbers, impl=impl)


def copy_to(sharding: jax.sharding.Sharding, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return jax.jit(jnp.copy, out_shardings=sharding)(value)
    dtype, whole = jnp.result_type(value), np.asarray(value)
    # A CPU device may take over what it is given, and a view would keep the whole array alive.
    return jax.make_array_from_callback(
        whole.shape, sharding, lambda at: np.array(whole[at], dtype)
    )


def types(tree: Any) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in named(tree).items()}


def check_types(before: dict[str, str], after: dict[str, str], culprit: str) -> None:
    """A resume restores into what `init` makes, and would cast the saved values to fit."""
    for name in before | after:
        if before.get(name) != after.get(name):
            raise RunError(
                f"{culprit} turned the state's {name} from {before.get(name, 'nothing')} into "
                f"{after.get(name, 'nothing')}. Give it its final type and shape in init."
            )


def _finite_sums(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array.sum()) for array in arrays], bool)


@jax.jit
def checksums(arrays: list[jax.Array]) -> jax.Array:
    """Returns a checksum of each array, computed on its device."""
    return jnp.array([_checksum(as_numbers(array)) for array in arrays], jnp.uint32)


def _checksum(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    if array.dtype.itemsize >= 4:
        array = jax.lax.bitcast_convert_type(array, jnp.uint32)
    else:
        array = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
    words = array.ravel()
    # Odd factors lose no bit, and the shift keeps two changes of sign from cancelling.
    factors = 2 * jnp.arange(words.size, dtype=jnp.uint32) + 1
    return ((words ^ (words >> 16)) * factors).sum(dtype=jnp.uint32)


def all_finite(tree: Any) -> jax.Array:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return jnp.array([jnp.isfinite(a).all() for a in arrays if is_inexact(a)], bool).all()


class JaxArrays(StateArrays):
    safetensors_tag = "flax"

    def __init__(self, peers: Peers, shardings: Shardings) -> None:
        self.peers, self.shardings = peers, shardings
        self.gather = jax.jit(lambda array: array, out_shardings=shardings.replicated)
        self._finite_sums = jax.jit(_finite_sums, out_shardings=shardings.replicated)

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
        arrays = {name: array for name, array in named(state).items() if is_inexact(array)}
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
    """Yields `weights` in the model's dtypes, and warns if that changes a value."""
    changed = []
    for name, value in weights.items():
        dtype = model[name].dtype
        with warnings.catch_warnings(action="ignore"):  # NumPy's don't name the array
            new = value.astype(dtype, copy=False)
            is_cast = value.dtype != dtype
            if is_cast and ((new.astype(value.dtype) != value) & (value == value)).any():
                changed.append(f"{name} ({value.dtype} to {dtype})")
        yield name, new
    if changed:
        log.warning(
            f"Weights lose precision in the model's types: {listed(changed)}. To keep them as "
            "they are, give the model their types. 64 bits also need ++backend.x64=true."
        )
