"""Building a model that is too large for a rank's memory, with its own constructor.

Building on the meta device and initialising afterwards gives other weights than the constructor
does, and needs the model's help. Here the constructor runs as it is, but large tensors live in
temporary files, and only those of the latest operation are in the process's memory.
"""

import ctypes
import logging
import mmap
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainkeel.backends.torch.distributed import device
from trainkeel.base.heap import THRIFTY_BYTES, keep_freed_memory, return_freed_memory
from trainkeel.base.tree import leaves
from trainkeel.cluster.placement import find_placement

log = logging.getLogger(__name__)

IN_MEMORY_BYTES = 32 * 2**20  # of the first tensors, so that a small model needs no file
SMALLEST_BYTES = 2**17
# transformers converts weights in threads, which a mode doesn't reach.
_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"
_PAGE_OUT = 21  # Linux's MADV_PAGEOUT, which Python doesn't name

_in_files: WeakSet[torch.UntypedStorage] = WeakSet()


class _Offloading(TorchFunctionMode):
    current: "_Offloading | None" = None

    def __init__(self) -> None:
        super().__init__()
        self.paused, self.made, self.before = False, 0, _private_bytes()
        self.held = 0  # the most that memory has grown by
        self.sharded_bytes = 0
        self.problem = _folder_problem()

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        # A property, such as `shape` or `grad`, reads no values and makes no tensor.
        if self.paused or getattr(function, "__name__", "") == "__get__":
            return result
        given = [leaf for _, leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        if _is_large(result) and not result.requires_grad and _is_new(result, given):
            self.made += result.nbytes
            if self.made > IN_MEMORY_BYTES and not self.problem:
                try:
                    _move_to_file(result)
                except (OSError, RuntimeError) as error:
                    self.problem = f"{tempfile.gettempdir()} can't take it ({error})"
        if large := list(filter(_is_large, given)):
            release(large)
            self.held = max(self.held, _private_bytes() - self.before)
        return result


@contextmanager
def building() -> Iterator[None]:
    chosen = _ONE_THREAD in os.environ
    os.environ.setdefault(_ONE_THREAD, "1")
    _Offloading.current = mode = _Offloading()
    return_freed_memory()
    try:
        with mode:
            yield
    finally:
        if mode.sharded_bytes < THRIFTY_BYTES or device().type != "cpu":
            keep_freed_memory()
        _Offloading.current = None
        if not chosen:
            del os.environ[_ONE_THREAD]


@contextmanager
def sharding(model: nn.Module) -> Iterator[None]:
    """Pauses the offloading while shards are made. Warns if the whole model has been in memory."""
    if (mode := _Offloading.current) is None:
        yield
        return
    size, held = sum(p.nbytes for p in model.parameters()), _private_bytes() - mode.before
    largest = max((p.nbytes for p in model.parameters()), default=0)
    was_held = max(held, mode.held) > size / 2 + largest + 4 * IN_MEMORY_BYTES
    if was_held and find_placement().rank == 0:
        cause = "its weights come from torch.load, NumPy or a thread. Load them from safetensors"
        cause = f"{mode.problem}. Point TMPDIR at a local disk" if mode.problem else cause
        log.warning(f"Each rank held this {size / 1e9:.2g} GB model to build it, since {cause}.")
    mode.paused, mode.sharded_bytes = True, mode.sharded_bytes + size
    try:
        yield
    finally:
        mode.paused, mode.made, mode.held, mode.before = False, 0, 0, _private_bytes()


def release(tensors: Iterable[torch.Tensor]) -> None:
    """Takes the pages of mapped files out of the process's memory. They come back when touched."""
    for storage in {tensor.untyped_storage() for tensor in tensors if _is_large(tensor)}:
        if storage in _in_files:
            _advise(storage, mmap.MADV_DONTNEED)
        elif not storage.resizable():  # such as a safetensors file's. This advice loses nothing
            _advise(storage, _PAGE_OUT)


def _move_to_file(tensor: torch.Tensor) -> None:
    storage = tensor.untyped_storage()
    with tempfile.NamedTemporaryFile(prefix="trainkeel-") as file:  # its mapping outlives its name
        file.write((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        file.flush()  # a full disk raises here, where a write to the mapping would be a SIGBUS
        mapped = torch.UntypedStorage.from_file(file.name, shared=True, nbytes=storage.nbytes())
    _in_files.add(mapped)
    tensor.set_(mapped, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_large(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
    return is_plain and value.is_cpu and not value.is_quantized and value.nbytes >= SMALLEST_BYTES


def _is_new(tensor: torch.Tensor, given: list[torch.Tensor]) -> bool:
    """Whether nothing else has its memory. One that can't be resized is NumPy's or a file's."""
    storage = tensor.untyped_storage()
    return storage.resizable() and all(
        type(other) in (torch.Tensor, nn.Parameter)
        and other.layout == torch.strided
        and other.untyped_storage() is not storage
        for other in given
    )


def _advise(storage: torch.UntypedStorage, advice: int) -> None:
    start = storage.data_ptr() - storage.data_ptr() % mmap.PAGESIZE
    length = storage.data_ptr() + storage.nbytes() - start
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


def _private_bytes() -> int:
    """Returns the resident memory that no file backs, or 0 outside Linux."""
    with suppress(OSError):
        _, resident, of_files, *_ = Path("/proc/self/statm").read_text().split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE
    return 0


def _folder_problem() -> str:
    folder = Path(tempfile.gettempdir()).resolve()
    with suppress(OSError):
        mounts = dict(re.findall(r"(?m)^\S+ (\S+) (\S+)", Path("/proc/mounts").read_text()))
        kinds = [mounts[str(path)] for path in (folder, *folder.parents) if str(path) in mounts]
        if kinds[:1] == ["tmpfs"]:
            return f"{folder} is in memory"
    return ""
