"""`checkpointer=dcp`: torch.distributed.checkpoint, holding tensors only."""

import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.distributed import COLLECTIVE_TIMEOUT, world_size
from trainkeel.backends.torch.state import owners, put_together, take_apart
from trainkeel.base import wire
from trainkeel.base.errors import RunError, UsageError
from trainkeel.run.frozen import Shards
from trainkeel.task import State

SKELETON = "skeleton.msgpack"


class DcpStore:
    def __init__(self) -> None:
        warnings.filterwarnings(
            "ignore", "torch.distributed is disabled"
        )  # said of any one process

    def shards(self, state: State) -> Shards:
        found: Shards = {}
        for name, tensor in take_apart(state)[0].items():
            place = f"{dist.get_rank()} of {world_size()}" if sync.is_sharded(tensor) else ""
            if tensor.layout == torch.strided and not tensor.is_quantized:
                found[name] = tensor.numel() * tensor.itemsize, {place: sync.local(tensor)}
        return found

    def save(
        self, state: State, folder: Path, elsewhere: Mapping[str, Path] = {}
    ) -> Callable[[], list[Path]]:
        import torch.distributed.checkpoint as dcp  # slow to import, so only when first needed

        tensors, skeleton = take_apart(state)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in elsewhere}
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

    def restore(self, state: State, folder: Path, elsewhere: Mapping[str, Path] = {}) -> State:
        import torch.distributed.checkpoint as dcp

        from trainkeel.backends.torch.safe_reader import SafeReader

        skeleton = wire.decode((folder / SKELETON).read_bytes())
        if missing := sorted(state.keys() - skeleton.keys()):
            raise UsageError(f"{folder} has no {missing[0]!r}: has the task's code changed?")
        existing, params = take_apart(state)[0], owners(state)
        tensors: dict[str, Any] = {}
        entries = tuple(f"{key}." for key in state)
        for source in dict.fromkeys([folder, *elsewhere.values()]):
            reader, part = SafeReader(source), {}
            for name, saved in reader.tensors().items():
                if f"{name}.".startswith(entries) and elsewhere.get(name, folder) == source:
                    # Optimizers make their state lazily. It is sharded as its parameter is.
                    param, dtype = params.get(name.rpartition(".")[0]), saved.properties.dtype
                    part[name] = _room(saved.size, dtype, existing.get(name), param)
            try:
                dcp.load(part, storage_reader=reader, no_dist=True)
            except dcp.CheckpointException as error:
                raise next(iter(error.failures.values()))[0] from None
            tensors |= part
        state = put_together(state, tensors, skeleton)
        restored = take_apart(state)[0]
        for name in existing.keys() & tensors.keys() & restored.keys():
            if restored[name].dtype != tensors[name].dtype:  # load_state_dict has cast it
                raise UsageError(
                    f"{folder} holds {name} as {tensors[name].dtype}, but the task makes it "
                    f"{restored[name].dtype}. Make it the saved type from the start."
                )
        return state

    @functools.cached_property
    def _group(self) -> Any:
        """Its own, because the save's collectives run in a thread beside those of training."""
        return (
            dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT) if world_size() > 1 else None
        )


def _room(size: torch.Size, dtype: torch.dtype, existing: Any, param: Any) -> torch.Tensor:
    """Where a saved tensor is loaded: in place, unless steps have changed its shape or type."""
    if existing is not None and (existing.shape, existing.dtype) == (size, dtype):
        return existing
    like = param if existing is None else existing
    if like is not None and like.shape == size and not like.is_sparse:
        return torch.empty_like(like, dtype=dtype)
    return torch.empty(size, dtype=dtype, device=None if existing is None else existing.device)
