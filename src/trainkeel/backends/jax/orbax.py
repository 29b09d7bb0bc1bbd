"""`checkpointer=orbax`: a Zarr 3 folder for each array, with one file of raw bytes for each shard.

Orbax reads it, onto any devices. We copy from a device with the calls that Orbax uses, and write
the files ourselves. Orbax's own save takes about twice the training time and twice the memory, its
files must be read back for checksums, and its ranks wait for each other on a shared disk.
"""

import functools
import itertools
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainkeel.backends.jax.arrays import (
    as_numbers,
    copy_to,
    from_numbers,
    is_key,
    named,
    path_name,
)
from trainkeel.base.errors import UsageError, listed
from trainkeel.run import frozen
from trainkeel.run.checkpoints import Fetch
from trainkeel.run.manifest import LARGEST_SHARE_COPIED_ON_CPU, Written, in_threads, write_files

log = logging.getLogger(__name__)

LEAST_BYTES_A_READ, MOST_READS = 256 * 2**20, 8
ZARR, PINNED = "zarr.json", "pinned_host"
HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"

Layout = tuple[Any, tuple[int, ...], tuple[int, ...]]  # a dtype, a shape and a shard's shape

_jitted_corner = jax.jit(frozen.corner)


class OrbaxStore:
    keeps_saved_dtypes = False  # for a state whose steps may change its types

    def __init__(self, replica_parallel: bool = False, pinned_host_transfer: bool = False) -> None:
        self._replica_parallel, self._pinned = replica_parallel, pinned_host_transfer
        self._buffers: dict[str, np.ndarray] = {}  # kept, since new memory is slow to touch

    def shards(self, state: Any) -> frozen.Shards:
        # On a CPU NumPy's is a view, and slicing that compiles nothing.
        view = np.asarray if jax.default_backend() == "cpu" else lambda data: data
        return {
            name: (array.nbytes, {str(s.index): view(s.data) for s in array.addressable_shards})
            for name, array in _stored(state).items()
        }

    def corner(self, shard: Any) -> Any:
        if isinstance(shard, np.ndarray):
            return frozen.corner(shard)
        corner = _jitted_corner(shard)  # several times quicker to launch than a slice
        corner.copy_to_host_async()
        return corner

    def save(
        self, state: Any, folder: Path, elsewhere: Mapping[str, Path] = {}
    ) -> Callable[[], Written]:
        """Returns once the arrays may change. Call the result before saving again."""
        stored = _stored(state)
        names = [name for name in stored if name not in elsewhere] or stored  # Orbax needs one
        arrays = {_file_name(name): stored[name] for name in names}
        layouts: dict[str, Layout] = {}
        shards, sharded_bytes = {}, 0
        for turn, name in enumerate(sorted(arrays, key=lambda name: -arrays[name].nbytes)):
            array = arrays[name]
            size = array.sharding.shard_shape(array.shape)
            layouts[name] = array.dtype, array.shape, size
            replicas = array.sharding.num_devices * math.prod(size) // array.size
            writer = turn % replicas if self._replica_parallel else 0
            for shard in (s for s in array.addressable_shards if s.replica_id == writer):
                place = ((at.start or 0) // n for at, n in zip(shard.index, size, strict=True))
                shards[".".join([f"{name}/c", *map(str, place)])] = shard.data
                sharded_bytes += shard.data.nbytes if size != array.shape else 0
        if jax.default_backend() == "cpu" and sharded_bytes > LARGEST_SHARE_COPIED_ON_CPU:
            written = _write(folder, shards, layouts)
            return lambda: written
        return functools.partial(_write, folder, self._copy_to_host(shards), layouts)

    def _copy_to_host(self, shards: dict[str, jax.Array]) -> dict[str, Any]:
        """Each shard is on one device. The copies last until the next call."""
        memories = jax.local_devices()[0].addressable_memories()
        if self._pinned and any(memory.kind == PINNED for memory in memories):
            # XLA keeps pinned memory in a pool, so only the first save has to allocate it.
            places = {k: shard.sharding.with_memory_kind(PINNED) for k, shard in shards.items()}
            return jax.block_until_ready(jax.device_put(shards, places, may_alias=False))
        if jax.default_backend() != "cpu":
            return jax.device_get(shards)
        # On a CPU that would give views, and the next step then couldn't reuse their memory.
        self._buffers = {name: self._buffer(name, shard.nbytes) for name, shard in shards.items()}
        in_threads(lambda name: np.copyto(self._buffers[name], _as_bytes(shards[name])), shards)
        return dict(self._buffers)

    def _buffer(self, name: str, size: int) -> np.ndarray:
        kept = self._buffers.get(name)
        return kept if kept is not None and kept.size == size else np.empty(size, np.uint8)

    def is_fetched_on_demand(self, name: str) -> bool:
        return "/" in name and not name.endswith(f"/{ZARR}")

    def restore(
        self,
        state: Any,
        folder: Path,
        elsewhere: Mapping[str, Path] = {},
        fetch: Fetch | None = None,
    ) -> Any:
        import orbax.checkpoint as ocp  # only here, to keep it out of the time to the first step

        leaves, arrays = named(state), _stored(state)
        folders = {_file_name(name): root for name, root in elsewhere.items()}
        saved: dict[str, Any] = {}
        for root in {folder, *folders.values()}:
            tree = self._checkpointer.metadata(root).item_metadata.tree
            saved |= {key: tree[key] for key in tree if folders.get(key, folder) == root}
        sources = _match_saved(state, arrays, saved, folder)
        wanted: dict[Path, dict[str, Any]] = defaultdict(dict)
        for name, key in sources.items():
            array = arrays[name]
            dtype = saved[key].dtype if self.keeps_saved_dtypes else array.dtype
            like = jax.ShapeDtypeStruct(array.shape, dtype, sharding=array.sharding)
            wanted[folders.get(key, folder)][key] = like
        self._report_dtypes(arrays, {name: saved[key] for name, key in sources.items()})
        if fetch:
            places = [(root / key, wanted[root][key]) for root in wanted for key in wanted[root]]
            fetch([path for place, like in places for path in _chunk_files(place, like)])
        jax.block_until_ready(leaves)  # an array that is still being made isn't freed
        for name in sources:
            if not is_key(leaves[name]):
                leaves[name].delete()  # so that the state isn't in memory twice
        found: dict[str, Any] = {}
        for root, likes in wanted.items():
            for part in _in_parts(likes):
                restore_args = ocp.checkpoint_utils.construct_restore_args(part)
                args = ocp.args.PyTreeRestore(part, restore_args=restore_args, partial_restore=True)
                found |= self._checkpointer.restore(root, args=args)
        for name, key in sources.items():
            leaves[name] = from_numbers(found[key], leaves[name])
            if key.endswith(".count"):  # groups may share one, and a step donates each array
                leaves[name] = copy_to(found[key].sharding, found[key])
        return jax.tree.structure(state).unflatten(leaves.values())

    def _report_dtypes(self, arrays: dict[str, Any], saved: dict[str, Any]) -> None:
        odd = [
            f"{name} (saved in {was.dtype}, made in {arrays[name].dtype})"
            for name, was in saved.items()
            if was.dtype != arrays[name].dtype
        ]
        if odd and jax.process_index() == 0:
            fate = "keep their saved types" if self.keeps_saved_dtypes else "are cast to fit"
            log.warning(f"These arrays of the checkpoint {fate}: {listed(odd)}.")

    @functools.cached_property
    def _checkpointer(self) -> Any:
        """Each rank reads as if it were alone, so that Orbax holds no barrier to hang in."""
        import orbax.checkpoint as ocp

        rank = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(rank, {rank}, f"rank{rank}")
        handlers = ocp.type_handlers.create_type_handler_registry(
            (jax.Array, ocp.type_handlers.ArrayHandler(primary_host=rank)),
            (np.ndarray, ocp.type_handlers.NumpyHandler()),
        )
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,
            use_zarr3=True,
            multiprocessing_options=alone,
            type_handler_registry=handlers,
        )
        return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _write(folder: Path, shards: dict[str, Any], layouts: dict[str, Layout]) -> Written:
    """Empties `shards`, so that each copy's memory is free as soon as it is written."""
    files: Any = {folder / name: map(_as_bytes, [shards.pop(name)]) for name in list(shards)}
    if jax.process_index() == 0:
        files |= {folder / name: [text.encode()] for name, text in _metadata(layouts).items()}
    return write_files(files)


def _metadata(layouts: dict[str, Layout]) -> dict[str, str]:
    """Lists the arrays as NumPy's, so that Orbax needs no record of the devices to read them."""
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


def _as_bytes(array: Any) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _chunk_files(folder: Path, like: jax.ShapeDtypeStruct) -> Iterator[Path]:
    """Yields the files in `folder` that this rank reads to restore the array as `like`."""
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


def _in_parts(likes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Orbax holds all that one call reads twice. But each call reads all arrays' metadata."""
    sizes = {key: like.size * like.dtype.itemsize for key, like in likes.items()}
    most, part, size = max(LEAST_BYTES_A_READ, sum(sizes.values()) // MOST_READS), {}, 0
    for key, like in likes.items():
        part[key], size = like, size + sizes[key]
        if size >= most:
            yield part
            part, size = {}, 0
    if part:
        yield part


def _stored(state: Any) -> dict[str, jax.Array]:
    return {name: as_numbers(array) for name, array in named(state).items() if array.size}


def _file_name(name: str) -> str:
    return name.replace("/", "%2F").replace("\\", "%5C")


# What optax.masked, partition and selective_transform put into the names of their state.
WRAPPERS = re.compile(r"\.inner_states\.[^.]+|\.inner_state(?=\.)")


def _match_saved(
    state: Any, arrays: Mapping[str, Any], saved: Mapping[str, Any], folder: Path
) -> dict[str, str]:
    """Returns the key in `saved` of each of the state's `arrays` that is to be restored."""
    sources = {name: _file_name(name) for name in arrays if _file_name(name) in saved}
    entries = tuple(f"{_file_name(str(entry))}." for entry in state if _optax_names(state[entry]))
    spare = {key for key in saved if key.startswith(entries)} - set(sources.values())
    moved = defaultdict(list)
    for key in spare:
        moved[WRAPPERS.sub("", key)].append(key)

    fresh, optimizers = [], _optax_names(state)
    for name, array in arrays.items():
        if name not in sources and any(f"{name}.".startswith(part) for part in optimizers):
            found = moved.pop(WRAPPERS.sub("", _file_name(name)), [])
            if len(found) != 1 or name.endswith(".count"):
                fresh.append(name)
                continue
            sources[name] = found[0]
        if name not in sources or saved[sources[name]].shape != array.shape:
            raise UsageError(f"{folder} has no {name} of this shape: has the task's code changed?")

    for name in [name for name in fresh if name.endswith(".count")]:
        if source := _count_to_follow(name, arrays, sources, saved):
            sources[name] = source
            fresh.remove(name)

    dropped = sorted(spare - set(sources.values()))
    for names, fate in (
        (fresh, "isn't in the checkpoint, and starts afresh"),
        (dropped, "is dropped"),
    ):
        if names and jax.process_index() == 0:
            log.warning(f"Some of the optimizer's state {fate}: {listed(names)}.")
    return sources


def _count_to_follow(
    name: str, arrays: Mapping[str, Any], sources: Mapping[str, str], saved: Mapping[str, Any]
) -> str | None:
    """Finds a saved count for a new group: its schedule goes on, and Adam's fits the moments."""

    def beside(count: str, names: Mapping[str, Any]) -> set[str]:
        return {other for other in names if other.startswith(count.removesuffix("count"))} - {count}

    own, entry = beside(name, arrays), name.split(".")[0]
    for key in [key for key in saved if key.startswith(f"{entry}.") and key.endswith(".count")]:
        theirs = beside(key, saved)
        if not (own or theirs) or any(sources.get(other) in theirs for other in own):
            return key
    return None


def _optax_names(tree: Any) -> list[str]:
    """Returns the prefix of the names of each Optax state in `tree`."""

    def is_state(node: Any) -> bool:
        return type(node).__module__.startswith("optax.")

    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_state)
    return [f"{path_name(path)}." for path, node in nodes if is_state(node)]
