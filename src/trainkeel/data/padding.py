"""How a source's `collate` pads, and padding its batches further, to one of a few lengths.

Only `collate` knows the side to pad and each field's filler, such as a pad token or -100. They are
learned by comparing some examples that were collated together with each one collated alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainkeel.data.fields import arrays_by_name, map_arrays
from trainkeel.data.source import Batch

POWERS_OF_TWO = [2**power for power in range(3, 31)]

Axis = tuple[str, int]  # a field's dotted name, and one of its axes


@dataclass(frozen=True)
class Padding:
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
