"""A step's inputs on its device: a batch from the host or a cached train set, and the `rng`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainkeel.base.tree import leaves, map_leaves
from trainkeel.data.fields import map_arrays
from trainkeel.data.source import Batch

MOST_SHAPES_TUNED = 8


class Sender:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_cpu = device, device.type == "cpu"
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None
        self._shapes: set[tuple[Any, ...]] = set()

    def __call__(self, batch: Batch) -> Batch:
        if self._on_cpu:
            return map_arrays(lambda _, array: from_numpy(array), batch)
        if torch.backends.cudnn.benchmark:  # it times every convolution anew for each shape
            self._shapes.add(tuple(array.shape for _, array in leaves(batch)))
            torch.backends.cudnn.benchmark = len(self._shapes) <= MOST_SHAPES_TUNED
        if self._stream is None:
            return map_arrays(lambda _, array: from_numpy(array).to(self._device), batch)

        def copy(_: str, array: np.ndarray) -> torch.Tensor:
            return from_numpy(array).pin_memory().to(self._device, non_blocking=True)

        with torch.cuda.stream(self._stream):  # overlaps with the step before
            tensors = map_arrays(copy, batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        for _, tensor in leaves(tensors):
            tensor.record_stream(torch.cuda.current_stream())
        return tensors


# torch has few kernels for these types, so their bits are gathered as signed numbers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class CachedDataset:
    def __init__(self, arrays: Batch, mask: np.ndarray, device: torch.device) -> None:
        self._arrays = map_arrays(lambda _, array: from_numpy(array).to(device), arrays)
        self._mask = from_numpy(mask).to(device)
        self._length = len(next(leaves(arrays))[1])

    def index(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.long() % self._length

    def batch(self, rows: torch.Tensor) -> Batch:
        """A negative row is padding, at the end of an epoch."""
        mask, rows = self._mask * (rows >= 0), rows % self._length

        def gather(_: object, array: torch.Tensor) -> torch.Tensor:
            if signed := _SIGNED.get(array.dtype):
                return array.view(signed).index_select(0, rows).view(array.dtype)
            return array.index_select(0, rows)

        return map_leaves(gather, self._arrays) | {"mask": mask}


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """Keeps the dtype, and shares the array's memory where torch can."""
    if array.dtype.isbuiltin == 2:  # bfloat16 or an 8-bit float, which NumPy knows as an extension
        if not isinstance(dtype := getattr(torch, array.dtype.name, None), torch.dtype):
            return from_numpy(array.astype(np.float32))
        return from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    try:
        return torch.from_numpy(array if array.flags.writeable else array.copy())
    except ValueError:  # another byte order, or a negative stride
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


class AnyDeviceGenerator:
    """As `generator=`, it stands for the default generator of whichever device a tensor is on.

    A torch.Generator serves one device, but a task may draw on the GPU or on the host. Both default
    generators are seeded for each step. In all else, this is the generator that it is given.
    """

    def __init__(self, own: torch.Generator) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __reduce__(self) -> Any:
        """A copy is a real generator, with a state of its own."""
        return self._own.__reduce__()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def default(value: Any) -> Any:
            return None if isinstance(value, cls) else value

        return function(*map(default, args), **{k: default(v) for k, v in (kwargs or {}).items()})
