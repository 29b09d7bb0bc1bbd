"""`checkpointer=orbax`.

Each rank saves its shards as if it were alone, and their files are then joined in one folder. So
Orbax holds no barrier to hang in, and ranks need no shared disk. The folder is an ordinary Orbax
checkpoint. Orbax's v1 API can't do this: it runs a device collective to compare the ranks' paths.
"""

import functools
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from trainkeel.backends.jax.arrays import as_numbers, copy_to, from_numbers, is_key, named
from trainkeel.backends.jax.matching import match_saved
from trainkeel.backends.jax.snapshot import snapshot
from trainkeel.base.errors import listed

log = logging.getLogger(__name__)


class OrbaxStore:
    keeps_saved_dtypes = False  # for a state whose steps may change its types

    def __init__(self, replica_parallel: bool = False, pinned_host_transfer: bool = False) -> None:
        self._replica_parallel, self._pinned = replica_parallel, pinned_host_transfer

    def save(self, state: Any, folder: Path) -> Callable[[], list[Path]]:
        ocp, rank = _orbax(), jax.process_index()
        own = folder.with_name(f"rank{rank}")
        # A list, so that sending can let go of it.
        unsent = [{_file_name(k): v for k, v in _stored(jax.block_until_ready(state)).items()}]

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

    def restore(self, state: Any, folder: Path) -> Any:
        ocp, leaves, arrays = _orbax(), named(state), _stored(state)
        saved = self._checkpointer.metadata(folder).item_metadata.tree
        sources = match_saved(state, arrays, saved, _file_name, folder)
        wanted = {}
        for name, key in sources.items():
            array = arrays[name]
            dtype = saved[key].dtype if self.keeps_saved_dtypes else array.dtype
            wanted[key] = jax.ShapeDtypeStruct(array.shape, dtype, sharding=array.sharding)
        self._report_dtypes(arrays, {name: saved[key] for name, key in sources.items()})
        for name in sources:
            if not is_key(leaves[name]):
                leaves[name].delete()  # so that the state isn't in memory twice
        restore_args = ocp.checkpoint_utils.construct_restore_args(wanted)
        args = ocp.args.PyTreeRestore(wanted, restore_args=restore_args, partial_restore=True)
        found = self._checkpointer.restore(folder, args=args)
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
