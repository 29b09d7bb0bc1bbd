"""`checkpointer=dcp`: the format of torch.distributed.checkpoint, holding tensors only.

DCP's stager copies the state, and DCP reads the files. We write them: DCP's own save pickles the
messages between ranks, and its writer takes the GIL from the loop many times for each tensor.
DCP is slow to import, so functions import it.
"""

import io
import math
import pickle
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.distributed import connect, world_size
from trainkeel.backends.torch.private import new_stager, place_in_file, shard_offsets
from trainkeel.backends.torch.state import owners, put_together, take_apart
from trainkeel.base import wire
from trainkeel.base.errors import RunError, UsageError
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.run.checkpoints import Fetch
from trainkeel.run.frozen import Shards
from trainkeel.run.manifest import LARGEST_SHARE_COPIED_ON_CPU, Written, write_files
from trainkeel.task import State

SKELETON, METADATA = "skeleton.msgpack", ".metadata"
FILE_BYTES = 512 * 2**20  # a larger share is split, so that it is written and sent in parallel
SMALL_BYTES = 2**20  # the first replica writes all smaller tensors, which makes fewer files

# DCP's metadata as plain data, which ranks can send to each other. Both are by tensor name.
Types = dict[str, tuple[str, list[int]]]  # a dtype and a shape
Chunks = dict[str, list[tuple[list[int], list[int], str, int, int]]]  # see `_metadata`


class DcpStore:
    """All ranks must call `save` and `restore`."""

    def __init__(self, pinned_host_transfer: bool = False) -> None:
        self._pinned = pinned_host_transfer and torch.cuda.is_available()
        self._stager: Any = None  # it keeps a host buffer for each tensor named in `_staged`
        self._staged: set[str] = set()
        # DCP warns of this whenever it loads with no collectives.
        warnings.filterwarnings("ignore", "torch.distributed is disabled")

    def shards(self, state: State) -> Shards:
        found: Shards = {}
        for name, tensor in take_apart(state)[0].items():
            sharded = sync.is_sharded(tensor)
            place = f"{torch.distributed.get_rank()} of {world_size()}" if sharded else ""
            if tensor.layout == torch.strided and not tensor.is_quantized:
                found[name] = _nbytes(tensor), {place: sync.local(tensor)}
        return found

    def save(
        self, state: State, folder: Path, elsewhere: Mapping[str, Path] = {}
    ) -> Callable[[], Written]:
        import torch.distributed.checkpoint  # noqa: F401 (here, and not in the writing thread)

        tensors, skeleton = take_apart(state)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in elsewhere}
        try:
            content = wire.encode(skeleton)
        except TypeError as error:
            raise RunError(f"the state can't be saved: {error}. Give it a state_dict.") from None
        types = {name: _type(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        channel = self._channel
        own = _share_to_write(tensors, channel)
        on_cpu = sum(t.nbytes for k, t in own.items() if sync.is_sharded(tensors[k]) and t.is_cpu)
        in_place = on_cpu > LARGEST_SHARE_COPIED_ON_CPU
        if in_place:  # but for whole tensors, which couldn't be resized once NumPy has seen them
            own = {k: t if sync.is_sharded(tensors[k]) else t.clone() for k, t in own.items()}
        else:
            own = self._stage(own)
        files, chunks = _lay_out(own, tensors, folder, channel.rank)
        written = write_files(files) if in_place else {}

        def finish() -> Written:
            of_ranks = channel.collect("listing the saved tensors", chunks)
            if channel.rank == 0:
                files[folder / METADATA] = [pickle.dumps(_metadata(types, _join(types, of_ranks)))]
                files[folder / SKELETON] = [content]
            return written | write_files(files)

        return finish

    def is_fetched_on_demand(self, name: str) -> bool:
        return name != SKELETON

    def restore(
        self,
        state: State,
        folder: Path,
        elsewhere: Mapping[str, Path] = {},
        fetch: Fetch = lambda paths: None,
    ) -> State:
        skeleton = wire.decode((folder / SKELETON).read_bytes())
        if missing := sorted(state.keys() - skeleton.keys()):
            raise UsageError(f"{folder} has no {missing[0]!r}: has the task's code changed?")
        existing, params = take_apart(state)[0], owners(state)
        entries = tuple(f"{key}." for key in state)

        def target(source: Path, name: str, dtype: str, shape: list[int]) -> torch.Tensor | None:
            if not f"{name}.".startswith(entries) or elsewhere.get(name, folder) != source:
                return None
            # Optimizers make their state lazily. It is sharded as its parameter is.
            param = params.get(name.rpartition(".")[0])
            return _target(torch.Size(shape), getattr(torch, dtype), existing.get(name), param)

        tensors: dict[str, Any] = {}
        for source in dict.fromkeys([folder, *elsewhere.values()]):
            tensors |= _load(source, partial(target, source), fetch)
        state = put_together(state, tensors, skeleton)
        restored = take_apart(state)[0]
        for name in existing.keys() & tensors.keys() & restored.keys():
            if restored[name].dtype != tensors[name].dtype:  # load_state_dict has cast it
                raise UsageError(
                    f"{folder} holds {name} as {tensors[name].dtype}, but the task makes it "
                    f"{restored[name].dtype}. Make it the saved type from the start."
                )
        return state

    @cached_property
    def _channel(self) -> Peers:
        """A save finishes in a thread beside training, so it needs a channel of its own."""
        return _peers().fork()

    def _stage(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Copies them to the host on the step's stream, since the next step writes in place."""
        # The stager would copy all that a view is part of, and lose a conjugate's sign.
        plain = {name: tensor for name, tensor in tensors.items() if _is_its_storage(tensor)}
        copies = None
        if self._stager and self._staged <= plain.keys():  # or it keeps frozen weights' buffers
            with suppress(AssertionError):  # it refuses a tensor that was resized in place
                copies = self._stager.stage(plain, self._pinned)
        if copies is None:
            if self._stager:
                self._stager.close()
            self._stager = new_stager(self._pinned)
            copies = self._stager.stage(plain, self._pinned)
        self._staged = set(plain)
        for device in {tensor.device for tensor in plain.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return copies | {k: t.to("cpu", copy=True) for k, t in tensors.items() if k not in plain}


def _share_to_write(tensors: dict[str, torch.Tensor], peers: Peers) -> dict[str, torch.Tensor]:
    """The ranks that hold the same values take turns, from the largest tensor down."""
    sizes, own = {name: _nbytes(tensor) for name, tensor in tensors.items()}, {}
    for turn, name in enumerate(sorted(tensors, key=lambda name: (-sizes[name], name))):
        tensor = tensors[name]
        replica, count = _replica(tensor) if sync.is_sharded(tensor) else (peers.rank, peers.size)
        writer = turn % count if sizes[name] >= SMALL_BYTES else 0
        if replica == writer and (values := sync.local(tensor)).numel():
            own[name] = values
    return own


def _replica(tensor: Any) -> tuple[int, int]:
    """Returns this rank's number among the ranks with the same shard, and their count."""
    mesh, replica, replicas = tensor.device_mesh, 0, 1
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            replica = replica * mesh.size(axis) + mesh.get_local_rank(axis)
            replicas *= mesh.size(axis)
    return replica, replicas


def _lay_out(
    own: dict[str, torch.Tensor], whole: dict[str, torch.Tensor], folder: Path, rank: int
) -> tuple[dict[Path, Any], Chunks]:
    """Returns the pieces of each of this rank's files, and where each tensor is among them."""
    files: dict[Path, Any] = {}
    chunks: Chunks = {}
    # Shards don't share a file with whole tensors, which every rank reads.
    groups = sync.buckets(
        own, FILE_BYTES, lambda name: sync.is_sharded(whole[name]), lambda name: _nbytes(own[name])
    )
    for number, names in enumerate(groups):
        path, start = folder / f"__{rank}_{number}.distcp", 0
        for name in names:
            pieces = _serialize(own[name])
            files.setdefault(path, []).extend(pieces)
            length = sum(map(len, pieces))
            chunks[name] = [(_offsets(whole[name]), [*own[name].shape], path.name, start, length)]
            start += length
    return files, chunks


def _serialize(tensor: torch.Tensor) -> list[Any]:
    """Returns the pieces of torch.save's archive. A plain CPU tensor's values aren't copied."""
    if not (tensor.is_cpu and _is_its_storage(tensor)):
        tensor = tensor.to("cpu", copy=True)
    if not _is_its_storage(tensor):
        torch.save(tensor, file := io.BytesIO())
        return [file.getbuffer()]
    head, tail = _archive_around(tensor.dtype, tensor.shape, tensor.stride())
    return [head, tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy(), tail]


@lru_cache(1024)
def _archive_around(dtype: torch.dtype, shape: torch.Size, stride: Any) -> list[bytearray]:
    """Returns what torch.save writes before and after the values of such a tensor."""
    parts = [bytearray()]
    file: Any = SimpleNamespace(
        write=lambda data: parts[-1].extend(data),
        seek=lambda *_: parts.append(bytearray()),
        flush=lambda: None,
    )
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu").as_strided(shape, stride), file)
    return parts


def _join(types: Types, of_ranks: list[Chunks]) -> Chunks:
    joined: Chunks = {}
    for name, (_, shape) in types.items():
        by_offsets = {tuple(chunk[0]): chunk for own in of_ranks for chunk in own.get(name, ())}
        joined[name] = list(by_offsets.values())
        if sum(math.prod(sizes) for _, sizes, *_ in joined[name]) != math.prod(shape):
            raise RunError(f"the ranks don't hold the whole of {name}: their states differ")
    return joined


def _metadata(types: Types, chunks: Chunks) -> Any:
    """Returns DCP's Metadata. A chunk is a box of a tensor, and its place in a file."""
    from torch.distributed.checkpoint import metadata

    tensors, places = {}, {}
    for name in chunks:
        (dtype, shape), boxes = types[name], []
        for offsets, sizes, file, start, length in chunks[name]:
            boxes.append(metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
            places[metadata.MetadataIndex(name, offsets)] = place_in_file(file, start, length)
        properties = metadata.TensorProperties(getattr(torch, dtype))
        tensors[name] = metadata.TensorStorageMetadata(properties, torch.Size(shape), boxes)
    flat_names = {name: (name,) for name in tensors}
    return metadata.Metadata(tensors, flat_names, places, metadata.StorageMeta())


def _load(folder: Path, target: Callable[..., Any], fetch: Fetch) -> dict[str, torch.Tensor]:
    """Loads each saved tensor for which `target(name, dtype, shape)` gives a place.

    The metadata lists every rank's chunks. So rank 0 alone reads it, and tells each rank its own.
    """
    import torch.distributed.checkpoint as dcp

    peers, label = _peers(), f"reading the checkpoint's {METADATA}"
    saved = cache(lambda: _read_metadata(folder))

    def chunks_for(boxes: dict[str, Any]) -> Chunks:
        return {name: _overlapping(saved()[1][name], *box) for name, box in boxes.items()}

    class Reader(dcp.FileSystemReader):  # which loads tensors with weights_only
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return _metadata(types, chunks)

    fetch([] if peers.rank else [folder / METADATA])
    types = rank_zero_call(peers, label, lambda: saved()[0])
    tensors = {name: t for name in types if (t := target(name, *types[name])) is not None}
    boxes = {name: [_offsets(t), [*sync.local(t).shape]] for name, t in tensors.items()}
    chunks = peers.ask(label, boxes, chunks_for)
    fetch({folder / file for own in chunks.values() for _, _, file, *_ in own})
    try:
        dcp.load(tensors, storage_reader=Reader(folder), no_dist=True)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    return tensors


def _read_metadata(folder: Path) -> tuple[Types, Chunks]:
    with (folder / METADATA).open("rb") as file:
        saved = _Unpickler(file).load()
    places = {
        (key.fqn, key.offset): (place.relative_path, place.offset, place.length)
        for key, place in saved.storage_data.items()
    }
    types: Types = {}
    chunks: Chunks = {}
    for name, tensor in saved.state_dict_metadata.items():
        types[name], chunks[name] = _type(tensor.properties.dtype, tensor.size), []
        for box in sorted(tensor.chunks, key=lambda box: (box.offsets[:1], box.sizes[:1])):
            chunks[name].append(([*box.offsets], [*box.sizes], *places[name, box.offsets]))
    return types, chunks


def _overlapping(chunks: list[Any], offsets: list[int], sizes: list[int]) -> list[Any]:
    """`chunks` are sorted along the first axis, so a search needn't go through all ranks'."""

    def overlap(begin: int, size: int, other_begin: int, other_size: int) -> bool:
        return max(begin, other_begin) < min(begin + size, other_begin + other_size)

    if offsets:  # a scalar has no axis
        first = bisect_right(chunks, offsets[0], key=lambda chunk: chunk[0][0] + chunk[1][0])
        end = bisect_left(chunks, offsets[0] + sizes[0], key=lambda chunk: chunk[0][0])
        chunks = chunks[first:end]
    return [chunk for chunk in chunks if all(map(overlap, offsets, sizes, *chunk[:2]))]


class _Unpickler(pickle.Unpickler):
    """Reads DCP's metadata, which is a pickle, without running code from it."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise RunError(f"the checkpoint's .metadata names {module}.{name}, and was refused")
        return super().find_class(module, name)


_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(k for k, v in vars(torch).items() if isinstance(v, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def _target(size: torch.Size, dtype: torch.dtype, existing: Any, param: Any) -> torch.Tensor:
    """A saved tensor is loaded in place, unless it is expanded, or its shape or type changed."""
    if existing is not None and (existing.shape, existing.dtype) == (size, dtype):
        return existing if sync.unexpanded(existing).shape == size else existing.new_empty(size)
    like = param if existing is None else existing
    if like is not None and like.shape == size and not like.is_sparse:
        return torch.empty_like(like, dtype=dtype)
    return torch.empty(size, dtype=dtype, device=None if existing is None else existing.device)


def _peers() -> Peers:
    return connect() if world_size() > 1 else Peers()


def _offsets(tensor: torch.Tensor) -> list[int]:
    return shard_offsets(tensor) if sync.is_sharded(tensor) else [0] * tensor.ndim


def _type(dtype: torch.dtype, shape: torch.Size) -> tuple[str, list[int]]:
    return str(dtype).removeprefix("torch."), list(shape)


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize  # a sparse tensor has no `nbytes`


def _is_its_storage(tensor: torch.Tensor) -> bool:
    """Whether its storage has its values as they are, and nothing else."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    if tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.storage_offset():
        return False
    return tensor.untyped_storage().nbytes() == tensor.nbytes
