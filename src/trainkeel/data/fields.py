"""The fields of a batch: arrays, perhaps nested or padded, and text, which stays on the host."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np

from trainkeel.base import wire
from trainkeel.base.arrays import to_numpy
from trainkeel.base.errors import UsageError
from trainkeel.base.tree import KeyPath, dotted, leaves, map_leaves
from trainkeel.data.source import Batch

Texts = dict[str, Any]  # by dotted name. In a batch, each is a list with one entry an example
Fields = tuple[Batch, Texts]
Axis = tuple[str, int]  # a field's dotted name, and one of its axes
log = logging.getLogger(__name__)

LARGEST_EXACT = 2**24  # above it, float32 can't tell whole numbers apart


class Whole(np.ndarray):
    """An array of a global batch that has no row for each example, so every rank holds it all."""


def map_arrays(function: Callable[[str, np.ndarray], Any], batch: Batch) -> Batch:
    """Replaces each array by `function(dotted name, array)`. A flat batch needs no tree walk."""
    return {
        key: function(key, value)
        if isinstance(value, np.ndarray)
        else map_leaves(lambda path, array: function(dotted(path), array), value, path=(key,))
        for key, value in batch.items()
    }


def arrays_by_name(batch: Batch) -> dict[str, np.ndarray]:
    return {dotted(path): array for path, array in leaves(batch)}


def to_fields(values: Mapping[str, Any], collated: bool = False) -> Fields:
    """A list becomes one array, unless it is `collated` and holds arrays or dicts."""
    texts: Texts = {}
    return _convert(values, (), texts, collated) or {}, texts


def _convert(value: Any, path: KeyPath, texts: Texts, collated: bool) -> Any:
    """Moves text into `texts`, and returns what is left, or None."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf" and value.dtype.isnative:
            return np.asarray(value)
        value = value.tolist() if value.dtype.kind in "OUT" else value
    if isinstance(value, Mapping):
        return {
            key: arrays
            for key, part in value.items()
            if (arrays := _convert(part, (*path, key), texts, collated)) is not None
        } or None
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, str | PathLike):
        texts[dotted(path)] = map_leaves(_as_text, value, plain=True)
        return None
    if collated and first is not value and (isinstance(first, Mapping) or np.ndim(first)):
        return [_convert(part, (*path, i), texts, collated) for i, part in enumerate(value)]
    if not wire.is_numeric((array := to_numpy(value, copy=False)).dtype):
        raise UsageError(f"{dotted(path)!r} isn't numeric. Convert it, or leave it out")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_text(_: KeyPath, value: Any) -> str | None:
    """A file's name can hold bytes that aren't UTF-8."""
    return None if value is None else str(value).encode(errors="backslashreplace").decode()


def downcast(batch: Batch, source: Any) -> Batch:
    """Converts float64 fields to float32, unless `data.keep_dtypes` names them."""
    kept = getattr(source, "keep_dtypes", ())

    def convert(name: str, array: np.ndarray) -> np.ndarray:
        return _to_float32(name, array) if array.dtype == np.float64 and name not in kept else array

    return map_arrays(convert, batch)


@functools.cache  # so that each is logged once
def log_downcast(key: str, is_lossy: bool = False) -> None:
    loss = f", which can't hold its values above {LARGEST_EXACT:,} exactly" if is_lossy else ""
    log.log(
        logging.WARNING if is_lossy else logging.INFO,
        f"The data's {key} is float64, and reaches the task as float32{loss}. "
        f"To keep it, add '+data.keep_dtypes=[{key}]'.",
    )


def _to_float32(key: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = array.astype(np.float32)
    changed = array[(converted != array) & ~np.isnan(array)]
    if changed.size:
        log_downcast(key, bool(np.abs(changed).max() > LARGEST_EXACT))
    return converted


@dataclass(frozen=True)
class Padding:
    """How a source's `collate` pads, so that its batches can be padded to one of a few lengths."""

    rowless: frozenset[str] = frozenset()  # fields whose first axis isn't the examples
    # The axes that vary. Those of one group grow together, as tokens and their weights do.
    groups: Sequence[Sequence[Axis]] = ()
    fillers: dict[str, Any] = field(default_factory=dict)  # empty if they couldn't be learned
    left: bool = False

    def extend(self, batch: Batch, buckets: Sequence[int]) -> Batch:
        """Pads each group's longest axis to the next bucket, and its other axes by as much."""
        if not self.fillers:
            return batch
        arrays, added = arrays_by_name(batch), dict[Axis, int]()
        for group in self.groups:
            length = max(arrays[name].shape[axis] for name, axis in group)
            bucket = min((size for size in buckets if size >= length), default=length)
            added |= dict.fromkeys(group, bucket - length)

        def pad(name: str, array: np.ndarray) -> np.ndarray:
            if name not in self.fillers:
                return array
            counts = (added.get((name, axis), 0) for axis in range(array.ndim))
            widths = [(count, 0) if self.left else (0, count) for count in counts]
            return np.pad(array, widths, constant_values=self.fillers[name])

        return map_arrays(pad, batch)


def learn_padding(together: Batch, apart: list[Batch]) -> Padding:
    """Learns the side and each field's filler from examples collated together, and each alone."""
    joint, singles = arrays_by_name(together), [arrays_by_name(batch) for batch in apart]
    rowless, groups = set(), defaultdict(list)
    for name, array in joint.items():
        shapes = [single[name].shape if name in single else () for single in singles]
        if array.shape[:1] != (len(singles),) or any(shape[:1] != (1,) for shape in shapes):
            rowless.add(name)
        for axis, lengths in enumerate(zip(*shapes, strict=False)):
            if len(set(lengths)) > 1:
                groups[tuple(length - lengths[0] for length in lengths)].append((name, axis))
    varying = {name for group in groups.values() for name, _ in group}
    for left in () if varying & rowless else (False, True):
        fillers = {
            k: _filler(joint[k], [single[k][0] for single in singles], left) for k in varying
        }
        if all(filler is not None for filler in fillers.values()):
            return Padding(frozenset(rowless), [*groups.values()], fillers, left)
    return Padding(frozenset(rowless), [*groups.values()])


def _filler(rows: np.ndarray, examples: list[np.ndarray], left: bool) -> Any:
    """Returns the one value that follows every example in its row, or else None."""
    # A language model's inputs and targets are shifted after padding, which leaves one more token.
    for slack in (0, 1):
        padding = []
        for row, example in zip(rows, examples, strict=True):
            row, example = (np.flip(row), np.flip(example)) if left else (row, example)
            if not np.array_equal(row[tuple(map(slice, example.shape))], example, equal_nan=True):
                return None
            outside = np.ones(row.shape, bool)
            outside[tuple(slice(length + slack) for length in example.shape)] = False
            padding.append(row[outside])
        if len(values := np.unique(np.concatenate(padding))) == 1:
            return values[0]
    return None
