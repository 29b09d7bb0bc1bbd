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

from trainkeel.backends.jax.runtime import named
from trainkeel.backends.jax.snapshot import snapshot
from trainkeel.base.errors import UsageError


class OrbaxStore:
    def __init__(self, replica_parallel: bool = False, pinned_host_transfer: bool = False) -> None:
        self._replica_parallel, self._pinned = replica_parallel, pinned_host_transfer

    def save(self, state: Any, folder: Path) -> Callable[[], list[Path]]:
        ocp, rank = _orbax(), jax.process_index()
        own = folder.with_name(f"rank{rank}")
        unsent = [_stored(jax.block_until_ready(state))]  # a list, so that sending can let go of it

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
        ocp, leaves = _orbax(), named(state)
        wanted = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
            for name, array in _stored(state).items()
        }
        saved = self._checkpointer.metadata(folder).item_metadata.tree
        if odd := [k for k, v in wanted.items() if k not in saved or saved[k].shape != v.shape]:
            raise UsageError(
                f"{folder} has no {odd[0]} of this shape: has the task's code changed?"
            )
        for name, leaf in leaves.items():
            if _file_name(name) in wanted and not _is_key(leaf):
                leaf.delete()  # so that the state isn't in memory twice
        restore_args = ocp.checkpoint_utils.construct_restore_args(wanted)
        args = ocp.args.PyTreeRestore(wanted, restore_args=restore_args, partial_restore=True)
        found = self._checkpointer.restore(folder, args=args)

        def refill(name: str, old: jax.Array) -> jax.Array:
            new = found.get(_file_name(name), old)
            return (
                jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
                if _is_key(old)
                else new
            )

        return jax.tree.structure(state).unflatten([refill(*item) for item in leaves.items()])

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
    arrays = {k: jax.random.key_data(v) if _is_key(v) else v for k, v in named(state).items()}
    return {_file_name(name): array for name, array in arrays.items() if array.size}


def _file_name(name: str) -> str:
    return name.replace("/", "%2F")


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
