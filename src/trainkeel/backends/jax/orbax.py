"""`checkpointer=orbax`: written by orbax_writer.py, and read by Orbax, on any devices."""

import functools
import logging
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
from trainkeel.backends.jax.orbax_writer import Writer, chunk_files, is_chunk
from trainkeel.base.errors import UsageError, listed
from trainkeel.run import frozen
from trainkeel.run.checkpoints import Fetch
from trainkeel.run.writing import Written

log = logging.getLogger(__name__)


LEAST_BYTES_A_READ, MOST_READS = 256 * 2**20, 8

_jitted_corner = jax.jit(frozen.corner)


class OrbaxStore:
    keeps_saved_dtypes = False  # for a state whose steps may change its types

    def __init__(self, replica_parallel: bool = False, pinned_host_transfer: bool = False) -> None:
        self._writer = Writer(replica_parallel, pinned_host_transfer)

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
        arrays = _stored(state)
        names = [name for name in arrays if name not in elsewhere] or arrays  # Orbax needs one
        return self._writer.start({_file_name(name): arrays[name] for name in names}, folder)

    def is_fetched_on_demand(self, name: str) -> bool:
        return is_chunk(name)

    def restore(
        self,
        state: Any,
        folder: Path,
        elsewhere: Mapping[str, Path] = {},
        fetch: Fetch | None = None,
    ) -> Any:
        ocp, leaves, arrays = _orbax(), named(state), _stored(state)
        homes = {_file_name(name): home for name, home in elsewhere.items()}
        saved: dict[str, Any] = {}
        for home in {folder, *homes.values()}:
            tree = self._checkpointer.metadata(home).item_metadata.tree
            saved |= {key: tree[key] for key in tree if homes.get(key, folder) == home}
        sources = match_saved(state, arrays, saved, _file_name, folder)
        wanted: dict[Path, dict[str, Any]] = defaultdict(dict)
        for name, key in sources.items():
            array = arrays[name]
            dtype = saved[key].dtype if self.keeps_saved_dtypes else array.dtype
            like = jax.ShapeDtypeStruct(array.shape, dtype, sharding=array.sharding)
            wanted[homes.get(key, folder)][key] = like
        self._report_dtypes(arrays, {name: saved[key] for name, key in sources.items()})
        if fetch:
            places = [(home / key, wanted[home][key]) for home in wanted for key in wanted[home]]
            fetch([path for place, like in places for path in chunk_files(place, like)])
        jax.block_until_ready(leaves)  # an array that is still being made isn't freed
        for name in sources:
            if not is_key(leaves[name]):
                leaves[name].delete()  # so that the state isn't in memory twice
        found: dict[str, Any] = {}
        for home, likes in wanted.items():
            for part in _in_parts(likes):
                restore_args = ocp.checkpoint_utils.construct_restore_args(part)
                args = ocp.args.PyTreeRestore(part, restore_args=restore_args, partial_restore=True)
                found |= self._checkpointer.restore(home, args=args)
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
        ocp, rank = _orbax(), jax.process_index()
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


def _orbax() -> Any:
    import orbax.checkpoint  # only when first needed, to keep it out of the time to the first step

    return orbax.checkpoint


def _stored(state: Any) -> dict[str, jax.Array]:
    return {name: as_numbers(array) for name, array in named(state).items() if array.size}


def _file_name(name: str) -> str:
    return name.replace("/", "%2F").replace("\\", "%5C")


# What optax.masked, partition and selective_transform put into the names of their state.
WRAPPERS = re.compile(r"\.inner_states\.[^.]+|\.inner_state(?=\.)")


def match_saved(
    state: Any,
    arrays: Mapping[str, Any],
    saved: Mapping[str, Any],
    key_of: Callable[[str], str],
    folder: Path,
) -> dict[str, str]:
    """For each of the state's `arrays` that is to be restored, its key in `saved`."""
    sources = {name: key_of(name) for name in arrays if key_of(name) in saved}
    entries = tuple(f"{key_of(str(entry))}." for entry in state if _of_optax(state[entry]))
    spare = {key for key in saved if key.startswith(entries)} - set(sources.values())
    moved = defaultdict(list)
    for key in spare:
        moved[WRAPPERS.sub("", key)].append(key)

    fresh, optimizers = [], _of_optax(state)
    for name, array in arrays.items():
        if name not in sources and any(f"{name}.".startswith(part) for part in optimizers):
            found = moved.pop(WRAPPERS.sub("", key_of(name)), [])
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
    """For a new group of parameters. Its schedule goes on, and Adam's count follows the moments."""

    def beside(count: str, names: Mapping[str, Any]) -> set[str]:
        return {other for other in names if other.startswith(count.removesuffix("count"))} - {count}

    own, entry = beside(name, arrays), name.split(".")[0]
    for key in [key for key in saved if key.startswith(f"{entry}.") and key.endswith(".count")]:
        theirs = beside(key, saved)
        if not (own or theirs) or any(sources.get(other) in theirs for other in own):
            return key
    return None


def _of_optax(tree: Any) -> list[str]:
    """How the names of Optax's states in `tree` begin."""

    def is_state(node: Any) -> bool:
        return type(node).__module__.startswith("optax.")

    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_state)
    return [f"{path_name(path)}." for path, node in nodes if is_state(node)]
