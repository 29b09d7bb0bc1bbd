"""`checkpointer=dcp`: torch.distributed.checkpoint, holding tensors only."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainkeel import wire
from trainkeel.backends.torch.distributed import COLLECTIVE_TIMEOUT, world_size
from trainkeel.backends.torch.state import owners, put_together, take_apart
from trainkeel.errors import RunError, UsageError
from trainkeel.task import State

SKELETON = "skeleton.msgpack"


class DcpStore:
    def save(self, state: State, folder: Path) -> Callable[[], list[Path]]:
        import torch.distributed.checkpoint as dcp  # slow to import, so only when first needed

        tensors, skeleton = take_apart(state)
        try:
            content = wire.encode(skeleton)
        except TypeError as error:
            raise RunError(f"the state can't be saved: {error}. Give it a state_dict.") from None
        rank = dist.get_rank() if world_size() > 1 else 0
        folder.mkdir(parents=True, exist_ok=True)
        writer = dcp.FileSystemWriter(folder, sync_files=False)  # the commit syncs them
        saving: Any = dcp.async_save(
            tensors, storage_writer=writer, process_group=self._group, no_dist=self._group is None
        )

        def finish() -> list[Path]:
            try:
                saving.result()
            except dcp.CheckpointException as error:
                if rank in error.failures:
                    raise error.failures[rank][0] from None
                return []  # the rank that failed reports it
            own = list(folder.glob(f"__{rank}_*.distcp"))
            if rank == 0:
                (folder / SKELETON).write_bytes(content)
                own += [folder / SKELETON, folder / ".metadata"]
            return own

        return finish

    def restore(self, state: State, folder: Path) -> State:
        import torch.distributed.checkpoint as dcp

        from trainkeel.backends.torch.safe_reader import SafeReader

        reader, skeleton = SafeReader(folder), wire.decode((folder / SKELETON).read_bytes())
        if missing := sorted(state.keys() - skeleton.keys()):
            raise UsageError(f"{folder} has no {missing[0]!r}: has the task's code changed?")
        existing, params, tensors = take_apart(state)[0], owners(state), {}
        for name, saved in reader.tensors().items():
            if name in existing and existing[name].shape == saved.size:
                tensors[name] = existing[name]
            elif name.startswith(tuple(f"{key}." for key in state)):
                # Optimizers make their state lazily. It is sharded as its parameter is.
                param, dtype = params.get(name.rpartition(".")[0]), saved.properties.dtype
                fits = param is not None and param.shape == saved.size
                tensors[name] = (
                    torch.empty_like(param, dtype=dtype)
                    if fits
                    else torch.empty(saved.size, dtype=dtype)
                )
        try:
            dcp.load(tensors, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:
            raise next(iter(error.failures.values()))[0] from None
        return put_together(state, tensors, skeleton)

    @functools.cached_property
    def _group(self) -> Any:
        """Its own, because the save's collectives run in a thread beside those of training."""
        return (
            dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) if world_size() > 1 else None
        )
