"""`checkpointer=orbax`.

Each rank saves its shards as if it were alone, and their files are then joined in one folder. So
Orbax holds no barrier to hang in, and ranks need no shared disk. The folder is an ordinary Orbax
checkpoint. Orbax's v1 API can't do this: it runs a device collective to compare the ranks' paths.
"""

import functools
import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainkeel.backends.jax.arrays import as_numbers, copy_to, from_numbers, is_key, named
from trainkeel.backends.jax.matching import match_saved
from trainkeel.backends.jax.snapshot import snapshot
from trainkeel.base.errors import listed
from trainkeel.run.frozen import Shards

log = logging.getLogger(__name__)


class OrbaxStore:
    keeps_saved_dtypes = False  # for a state whose steps may change its types

    def __init__(self, replica_parallel: bool = False, pinned_host_transfer: bool = False) -> None:
        self._replica_parallel, self._pinned = replica_parallel, pinned_host_transfer

    def shards(self, state: Any) -> Shards:
        # On a CPU NumPy's is a view, and slicing that compiles nothing.
        view = np.asarray if jax.default_backend() == "cpu" else lambda data: data
        return {
            name: (array.nbytes, {str(s.index): view(s.data) for s in array.addressable_shards})
            for name, array in _stored(state).items()
        }

    def save(
        self, state: Any, folder: Path, elsewhere: Mapping[str, Path] = {}
    ) -> Callable[[], list[Path]]:
        ocp, rank = _orbax(), jax.process_index()
        own = folder.with_name(f"rank{rank}")
        arrays = _stored(jax.block_until_ready(state))
        names = [name for name in arrays if name not in elsewhere] or arrays  # Orbax needs one
        unsent = [{_file_name(k): arrays[k] for k in names}]  # a list, so that sending can let go

        def send() -> None:
            while unsent:
                self._checkpointer.save(own, args=ocp.args.PyTreeSave(unsent.pop()))

        if jax.default_backend() == "cpu":
            unsent[0] = snapshot(unsent[0])  # and all of Orbax's work is left to the background
        else:
            send()  # returns once the arrays are on the host

        def join() -> list[Path]:
            send()
            self._checkpointer.wait_until_finished()
            moved = []
            for path in [path for path in own.rglob("*") if path.is_file()]:
                # Every rank writes the same metadata; rank 0's is kept.
                if rank == 0 or (path.parent != own and path.name != "zarr.json"):
                    moved.append(folder / path.relative_to(own))
                    moved[-1].parent.mkdir(parents=True, exist_ok=True)
                    path.replace(moved[-1])
            shutil.rmtree(own)
            return moved

        return join

    def restore(self, state: Any, folder: Path, elsewhere: Mapping[str, Path] = {}) -> Any:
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
        for name in sources:
            if not is_key(leaves[name]):
                leaves[name].delete()  # so that the state isn't in memory twice
        found: dict[str, Any] = {}
        for home, part in wanted.items():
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
        ocp, rank = _orbax(), jax.process_index()
        # Orbax warns at each save that there is no OCDBT store to merge.
        logging.getLogger("absl").addFilter(lambda record: "merge of OCDBT" not in str(record.msg))
        alone = ocp.options.MultiprocessingOptions(rank, {rank}, f"rank{rank}")
        arrays = ocp.type_handlers.ArrayHandler(
            primary_host=rank, use_replica_parallel=self._replica_parallel
        )
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,  # one file a shard, so that ranks' files don't overlap
            use_zarr3=True,
            use_compression=False,
            multiprocessing_options=alone,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(
                (jax.Array, arrays)
            ),
            enable_pinned_host_transfer=self._pinned,
        )
        options = ocp.options.AsyncOptions(
            timeout_secs=86400, create_directories_asynchronously=False
        )
        return ocp.AsyncCheckpointer(handler, multiprocessing_options=alone, async_options=options)


def _orbax() -> Any:
    import orbax.checkpoint  # only when first needed, to keep it out of the time to the first step

    return orbax.checkpoint


def _stored(state: Any) -> dict[str, jax.Array]:
    return {name: as_numbers(array) for name, array in named(state).items() if array.size}


def _file_name(name: str) -> str:
    return name.replace("/", "%2F").replace("\\", "%5C")
