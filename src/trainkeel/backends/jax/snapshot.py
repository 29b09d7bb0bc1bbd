"""A copy of arrays on CPU devices, for a save that goes on while training changes them.

There Orbax keeps views, not copies. The next step then can't reuse their memory, and faults in a
new state a page at a time, which takes several times as long as NumPy's copy into huge pages.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

ALIGNMENT = 64  # bytes, at which JAX takes over a host array without copying it again


def snapshot(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return dict(zip(arrays, pool.map(_copy, arrays.values()), strict=True))


def _copy(array: jax.Array) -> jax.Array:
    copies: dict[str, np.ndarray] = {}  # replicas share one
    parts = []
    for shard in array.addressable_shards:
        if (place := str(shard.index)) not in copies:
            copies[place] = _aligned_copy(np.asarray(shard.data))
        parts.append(jax.device_put(copies[place], shard.device))
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)


def _aligned_copy(source: np.ndarray) -> np.ndarray:
    room = np.empty(source.nbytes + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    copy = room[start : start + source.nbytes].view(source.dtype).reshape(source.shape)
    copy[...] = source
    return copy
