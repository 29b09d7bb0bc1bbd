"""Writing arrays in Orbax's format: a Zarr 3 folder for each, with one file of raw bytes a shard.

Orbax's own writer takes about 3 ms of processor time an array, much of it under the GIL, and its
ranks need a shared disk. Here a rank writes its shards alone, and rank 0 the metadata.
"""

import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainkeel.run.writing import LARGEST_SHARE_COPIED_ON_CPU, Written, in_threads, write_file

ZARR = "zarr.json"
HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"

Layout = tuple[Any, tuple[int, ...], tuple[int, ...]]  # a dtype, a shape and a shard's shape


class Writer:
    def __init__(self, replica_parallel: bool, pinned: bool) -> None:
        self._replica_parallel, self._snapshots = replica_parallel, Snapshots(pinned)

    def start(self, arrays: dict[str, jax.Array], folder: Path) -> Callable[[], Written]:
        """Returns once the arrays may change. Call the function before starting again."""
        layouts = {
            k: (a.dtype, a.shape, a.sharding.shard_shape(a.shape)) for k, a in arrays.items()
        }
        shards, sharded_bytes = {}, 0
        for turn, name in enumerate(sorted(arrays, key=lambda name: -arrays[name].nbytes)):
            array, size = arrays[name], layouts[name][2]
            replicas = array.sharding.num_devices * math.prod(size) // array.size
            writer = turn % replicas if self._replica_parallel else 0
            for shard in (s for s in array.addressable_shards if s.replica_id == writer):
                place = ((at.start or 0) // n for at, n in zip(shard.index, size, strict=True))
                shards[".".join([f"{name}/c", *map(str, place)])] = shard.data
                sharded_bytes += shard.data.nbytes if size != array.shape else 0
        if jax.default_backend() == "cpu" and sharded_bytes > LARGEST_SHARE_COPIED_ON_CPU:
            written = _write(folder, shards, layouts)
            return lambda: written
        return partial(_write, folder, self._snapshots.take(shards), layouts)


def is_chunk(name: str) -> bool:
    return "/" in name and not name.endswith(f"/{ZARR}")


def chunk_files(folder: Path, like: jax.ShapeDtypeStruct) -> Iterator[Path]:
    """Those of the array in `folder` that this rank reads, to restore it as `like`."""
    zarr = json.loads((folder / ZARR).read_bytes())
    sizes = zarr["chunk_grid"]["configuration"]["chunk_shape"]
    separator = zarr["chunk_key_encoding"].get("configuration", {}).get("separator", "/")
    for index in like.sharding.addressable_devices_indices_map(like.shape).values():
        axes = [
            range((at.start or 0) // size, -(-(at.stop or length) // size))
            for at, size, length in zip(index, sizes, like.shape, strict=True)
        ]
        for place in itertools.product(*axes):
            yield folder / separator.join(["c", *map(str, place)])


def _write(folder: Path, shards: dict[str, Any], layouts: dict[str, Layout]) -> Written:
    """Empties `shards`, so that each copy's memory is free as soon as it is written."""
    records = _metadata(layouts) if jax.process_index() == 0 else {}

    def write(name: str) -> Written:
        content = records[name].encode() if name in records else as_bytes(shards.pop(name))
        return write_file(folder / name, content)

    names = [*shards, *records]
    folder.mkdir(parents=True, exist_ok=True)
    for array in {name.rpartition("/")[0] for name in names if "/" in name}:
        (folder / array).mkdir(exist_ok=True)
    return {path: entry for one in in_threads(write, names) for path, entry in one.items()}


def _metadata(layouts: dict[str, Layout]) -> dict[str, str]:
    """They are listed as NumPy's, so that Orbax needs no record of the devices to read them."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {
        str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value}
        for name in layouts
    }
    options = {"use_ocdbt": False, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
    zarr = {layout: json.dumps(_zarr(*layout)) for layout in set(layouts.values())}
    return {f"{name}/{ZARR}": zarr[layout] for name, layout in layouts.items()} | {
        "_METADATA": json.dumps({"tree_metadata": tree, **options}),
        "_CHECKPOINT_METADATA": json.dumps({"item_handlers": HANDLER}),
        "commit_success.txt": "",
    }


def _zarr(dtype: Any, shape: tuple[int, ...], shard_shape: tuple[int, ...]) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "data_type": dtype.name,
        "shape": shape,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        "fill_value": {"b": False, "c": [0, 0]}.get(dtype.kind, 0),
    }


PINNED = "pinned_host"


class Snapshots:
    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._buffers: dict[str, np.ndarray] = {}  # kept, since new memory is slow to touch

    def take(self, shards: dict[str, jax.Array]) -> dict[str, Any]:
        """Each is on one device. `as_bytes` reads a copy, which lasts until the next call."""
        if self._pinned and _has_pinned_memory():
            # XLA keeps pinned memory in a pool, so only the first save has to allocate it.
            places = {k: shard.sharding.with_memory_kind(PINNED) for k, shard in shards.items()}
            return jax.block_until_ready(jax.device_put(shards, places, may_alias=False))
        if jax.default_backend() != "cpu":
            return jax.device_get(shards)
        # On a CPU that would give views, and the next step then couldn't reuse their memory.
        self._buffers = {name: self._buffer(name, shard.nbytes) for name, shard in shards.items()}
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(np.copyto, self._buffers.values(), map(as_bytes, shards.values())))
        return dict(self._buffers)

    def _buffer(self, name: str, size: int) -> np.ndarray:
        kept = self._buffers.get(name)
        return kept if kept is not None and kept.size == size else np.empty(size, np.uint8)


def as_bytes(array: Any) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _has_pinned_memory() -> bool:
    return any(memory.kind == PINNED for memory in jax.local_devices()[0].addressable_memories())
