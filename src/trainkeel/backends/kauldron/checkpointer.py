"""The drop-in that gives Kauldron's checkpoints checksums, and keeps their layout."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import xxhash
from etils import epath
from kauldron import kd

from trainkeel.backends.jax.arrays import named
from trainkeel.backends.jax.distributed import connect
from trainkeel.backends.kauldron import private
from trainkeel.base.errors import RunError
from trainkeel.cluster.collective import collective_call, rank_zero_call, share_out
from trainkeel.cluster.peers import Peers
from trainkeel.run import manifest
from trainkeel.run.checkpoints import find_damage

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ChecksummedCheckpointer(kd.ckpts.Checkpointer):
    """Never restores a damaged checkpoint, and never saves weights that aren't finite."""

    replica_parallel: bool = False
    pinned_host_transfer: bool = False

    def save(self, state: Any, *, step: int, **options: Any) -> bool:
        self.wait_until_finished()
        _refuse_non_finite(getattr(state, "train_state", state), step)
        super().save(_WithHandler(state, self._handler), step=step, **options)
        if saved := step in self.all_steps:
            self._damage[step] = None
            self._pending.append(self._thread.submit(self._write_manifest, step, connect().fork()))
        return saved

    def restore(self, state: Any, *, step: int = -1, **options: Any) -> Any:
        self.wait_until_finished()
        if step == -1 and (newest := self.latest_step) is not None:
            step = newest
            if hasattr(state, "ds_iter"):  # training goes on, and will save those steps again
                self._set_aside([later for later in self.all_steps if later > step])
        elif step in self.all_steps and (problem := self._find_damage(step)):
            raise RunError(f"{self._path(step)} is damaged ({problem}).")
        with self._reader() as reader:
            return reader.restore(state, step=step, **options)

    @property
    def latest_step(self) -> int | None:
        """Returns the newest undamaged step. All processes must ask, as they share the checking."""
        steps = sorted(self.all_steps, reverse=True)
        whole = next((step for step in steps if not self._find_damage(step)), None)
        if steps and whole is None:
            raise RunError(f"Every checkpoint in {self.workdir} is damaged: {self._damage}")
        return whole

    def item_metadata(self, step: int = -1) -> dict[str, Any]:
        with self._reader() as reader:
            return reader.item_metadata(step)

    def wait_until_finished(self) -> None:
        while self._pending:
            self._pending.pop().result()
        super().wait_until_finished()

    def close(self) -> None:
        self.wait_until_finished()
        super().close()

    def _write_manifest(self, step: int, peers: Peers) -> None:
        folder, label = self._path(step), f"saving checkpoint {step}"
        collective_call(peers, label, super().wait_until_finished)
        share = share_out(peers, label, lambda: sorted(_files(folder)))
        own = collective_call(peers, label, lambda: {n: _describe(folder / n) for n in share})
        files = peers.fold(label, own, lambda a, b: a | b, share=False)

        def write() -> None:
            if files:  # or else the rules for keeping checkpoints have already removed it
                (folder / manifest.NAME).write_bytes(manifest.render(step, files))

        rank_zero_call(peers, label, write)

    def _find_damage(self, step: int) -> str | None:
        folder = self._path(step)

        def read() -> manifest.Files:
            if not (folder / manifest.NAME).exists():
                log.warning(f"{folder} has no checksums, so it is used unchecked.")
                return {}
            return manifest.parse((folder / manifest.NAME).read_bytes(), step, folder)

        def verify(files: manifest.Files) -> None:
            for name, expected in files.items():
                if not (folder / name).exists() or _describe(folder / name) != expected:
                    raise manifest.Damaged(f"{name} is missing or has changed")

        if step not in self._damage:
            self._damage[step] = find_damage(connect(), step, read, verify)
            if self._damage[step]:
                log.warning(f"{folder} is damaged ({self._damage[step]}).")
        return self._damage[step]

    def _set_aside(self, steps: list[int]) -> None:
        def copy(step: int) -> None:  # object stores have no rename
            target = epath.Path(self.workdir) / "set_aside" / f"{step}-damaged-{time.time_ns()}"
            for name in _files(self._path(step)):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (self._path(step) / name).copy(target / name)
            log.warning(f"{self._path(step)} was moved to {target}.")

        for step in steps:
            rank_zero_call(connect(), "setting a checkpoint aside", lambda step=step: copy(step))  # type: ignore[misc]
            self.delete(step)

    def _path(self, step: int) -> epath.Path:
        return epath.Path(self.workdir) / "checkpoints" / f"ckpt_{step}"

    def _reader(self) -> kd.ckpts.Checkpointer:
        return kd.ckpts.Checkpointer(
            workdir=self.workdir,
            save_interval_steps=1,
            multiprocessing_options=self.multiprocessing_options,
            create=self.create,
        )

    @cached_property
    def _handler(self) -> ocp.PyTreeCheckpointHandler:
        """Writes the same files as Orbax's standard handler, which lacks our two options."""
        kinds = ocp.type_handlers
        arrays = kinds.ArrayHandler(
            primary_host=self.multiprocessing_options.primary_host,
            use_replica_parallel=self.replica_parallel,
            array_metadata_store=private.metadata_store(),
        )
        others = [(k, kinds.get_type_handler(k)) for k in (int, float, str, np.number, np.ndarray)]
        return ocp.PyTreeCheckpointHandler(
            multiprocessing_options=self.multiprocessing_options,
            type_handler_registry=kinds.create_type_handler_registry((jax.Array, arrays), *others),
            enable_pinned_host_transfer=self.pinned_host_transfer,
        )

    @cached_property
    def _damage(self) -> dict[int, str | None]:
        return {}

    @cached_property
    def _pending(self) -> list[Future]:
        return []

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "checksums")


class _WithHandler(kd.ckpts.items.CheckpointItem):
    """An item to save, with another handler for its arrays."""

    def __init__(self, item: kd.ckpts.items.CheckpointItem, handler: Any) -> None:
        self._item, self._handler = item, handler

    def __kd_ocp_handlers__(self) -> Any:
        def swap(handler: Any) -> Any:
            return self._handler if isinstance(handler, ocp.StandardCheckpointHandler) else handler

        return jax.tree.map(swap, self._item.__kd_ocp_handlers__())

    def __kd_ocp_save_args__(self) -> Any:
        def swap(args: Any) -> Any:
            if isinstance(args, ocp.args.Composite):
                return ocp.args.Composite(**{name: swap(part) for name, part in args.items()})
            return (
                ocp.args.PyTreeSave(args.item) if isinstance(args, ocp.args.StandardSave) else args
            )

        return swap(self._item.__kd_ocp_save_args__())

    def __kd_ocp_restore_args__(self) -> Any:
        return self._item.__kd_ocp_restore_args__()


def _refuse_non_finite(state: Any, step: int) -> None:
    with jax.transfer_guard("allow"):
        for name, array in named(getattr(state, "params", None)).items():
            if jnp.issubdtype(array.dtype, jnp.inexact) and not jnp.isfinite(array).all():
                raise RunError(f"{name} is not finite at step {step}, so the state wasn't saved")


def _files(folder: epath.Path, prefix: str = "") -> Iterator[str]:
    for path in folder.iterdir() if folder.exists() else ():
        name = prefix + path.name
        yield from _files(path, f"{name}/") if path.is_dir() else [name]


def _describe(path: epath.Path) -> dict[str, Any]:
    digest, size = xxhash.xxh3_128(), 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            digest.update(chunk)
            size += len(chunk)
    return {"size": size, "xxh3_128": digest.hexdigest()}
