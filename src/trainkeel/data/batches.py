"""The order of an indexed source's examples, and this rank's slice of each global batch of them.

The order is a pure function of the seed and the position, so a resume seeks. A slice is padded and
masked to one number of rows.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from trainkeel.base import wire
from trainkeel.base.arrays import to_numpy
from trainkeel.base.errors import UsageError
from trainkeel.data.fields import Fields, Texts, Whole, downcast, map_arrays
from trainkeel.data.reading import Request, augments, check_labels, collates, read_fields, traits_of
from trainkeel.data.source import Batch, Source, Wrapper

log = logging.getLogger(__name__)

MANY_SHAPES = 20
_ROUNDS = 6
_BLOCK = 16384  # positions worked out at a time


class Item(NamedTuple):
    batch: Batch
    position: Any  # where to start so that the next batch follows
    texts: Texts | None = None  # of this rank's real rows
    own_shapes: bool = False  # this rank collated it alone, so the others' shapes may differ
    new_shape: bool = False  # the step will compile for it, on all ranks
    steps: int = 1  # more only where the data is on the device: see ResidentFeed
    # Each row's place in its set, as long as the mask. With the data on the device, a line a step.
    index: Any = None


class OnDemand(Iterator[Item]):
    """Items that mustn't be read beside the steps, since both may use one random generator."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items

    def __next__(self) -> Item:
        return next(self._items)


@dataclass(frozen=True)
class Layout:
    """How a global batch is divided. Real rows come first, in rank order, and padding last."""

    batch_size: int
    rank: int = 0
    ranks: int = 1
    multiple: int = 1  # a rank's rows must divide by this: its devices times the microbatches
    microbatches: int = 1
    sliced: bool = False  # whether even the padding must be the same for any number of ranks

    @cached_property
    def rows(self) -> int:
        return -(-self.batch_size // (self.ranks * self.multiple)) * self.multiple

    def share(self, start: int, stop: int) -> tuple[int, int]:
        first = min(start + self.rank * self.rows, stop)
        return first, min(first + self.rows, stop)

    def pad(self, batch: Batch, real: int) -> Batch:
        """Padding repeats real rows, which keeps activations finite and batch statistics sane."""
        if real < self.rows:
            rows = np.arange(self.rows) % max(real, 1)
            batch = map_arrays(lambda _, array: array[rows], batch)
        return self.masked(batch, real)

    def masked(self, batch: Batch, real: int) -> Batch:
        mask = np.zeros(self.rows, np.float32)
        mask[:real] = 1
        if "mask" in batch:
            raise ValueError("'mask' is the batch's mask of real rows: give yours another name")
        return batch | {"mask": mask}


class Batcher:
    """Says which examples of a global batch this rank reads, and makes its item of them."""

    def __init__(self, source: Any, layout: Layout, num_classes: int | None) -> None:
        self._source, self._layout, self._num_classes = source, layout, num_classes
        self._collates, self._traits = collates(source), traits_of(source)
        self._global = self._traits.buckets is not None
        self._shapes: set[str] = set()

    def choose(self, start: int, stop: int) -> tuple[Sequence[int], int]:
        """Returns the positions to read, and how many of this rank's rows are real."""
        first, last = self._layout.share(start, stop)
        # A rank with no share still needs one example, as the pattern for its padding.
        chosen: Sequence[int] = range(first, last) or range(start, start + 1)
        rows = self._layout.rows
        if not self._collates:
            if self._layout.sliced and last - first < rows:
                own = range(self._layout.rank * rows, (self._layout.rank + 1) * rows)
                chosen = [start + row % (stop - start) for row in own]
            return chosen, last - first
        if self._global:
            chosen, rows = range(start, stop), rows * self._layout.ranks
        # Only `collate` knows how rows are joined, so it gets those that pad the batch too.
        return [chosen[row % len(chosen)] for row in range(rows)], last - first

    def item(self, fields: Fields, indices: Sequence[int], real: int, position: Any) -> Item:
        batch, layout = downcast(fields[0], self._source), self._layout
        first = layout.rank * layout.rows if self._global else 0
        texts = {name: text[first : first + real] for name, text in fields[1].items()}
        index = np.array(indices[first : first + layout.rows], np.int64)
        if not self._collates:
            check_labels(batch, indices, self._num_classes)
            index = np.resize(index, layout.rows) if real < layout.rows else index
            batch = layout.masked(batch, real) if layout.sliced else layout.pad(batch, real)
            return Item(batch, position, texts, index=index)

        def has_rows(name: str, array: Any) -> bool:
            rowless = name in self._traits.padding.rowless or not isinstance(array, np.ndarray)
            return not rowless and array.shape[:1] == (len(indices),)

        def own(name: str, array: np.ndarray) -> np.ndarray:
            return array[first:][: layout.rows] if has_rows(name, array) else array.view(Whole)

        # Negative labels within a row, such as -100, are padding.
        labels = {k: batch[k] for k in ("label", "targets") if has_rows(k, batch.get(k))}
        labels = {k: v if v.ndim == 1 else np.maximum(v, 0) for k, v in labels.items()}
        check_labels(labels, indices, self._num_classes)
        if not self._global:
            return Item(layout.masked(batch, real), position, texts, own_shapes=True, index=index)
        batch = map_arrays(own, self._traits.padding.extend(batch, self._traits.buckets or ()))
        is_new = self._is_new(batch)
        return Item(layout.masked(batch, real), position, texts, new_shape=is_new, index=index)

    def _is_new(self, batch: Batch) -> bool:
        if (shapes := str(map_arrays(lambda _, array: array.shape, batch))) in self._shapes:
            return False
        self._shapes.add(shapes)
        if len(self._shapes) == MANY_SHAPES and self._layout.rank == 0:
            log.warning(
                f"Batches have had {MANY_SHAPES} shapes, such as {shapes}, and each is compiled. "
                "Round lengths up in collate, or give the source fewer length_buckets."
            )
        return True


def train_batches(
    source: Source,
    layout: Layout,
    steps: range,
    position: int,
    seed: int,
    num_classes: int | None = None,
    total: int | None = None,
) -> Iterator[Item]:
    """`position` counts the examples already used, and `total` is as in `batch_ranges`."""
    ranges = islice(batch_ranges(position, layout.batch_size, len(source), total), len(steps))
    return _read_items(source, Batcher(source, layout, num_classes), ranges, seed)


def eval_batches(
    source: Source,
    layout: Layout,
    position: int = 0,
    max_examples: int | None = None,
    num_classes: int | None = None,
) -> Iterator[Item]:
    """Yields each example once, in order."""
    total = min(len(source), max_examples or len(source))
    ranges = batch_ranges(position, layout.batch_size, total, total)
    return _read_items(source, Batcher(source, layout, num_classes), ranges, None)


def batch_ranges(start: int, size: int, length: int, total: int | None) -> Iterator[range]:
    """Yields each batch's positions in the training order, whose epochs have this `length`.

    With a `total` of examples to train on, a batch ends where an epoch does, and at that total.
    With none, batches are full, and run on across epochs.
    """
    while total is None or start < total:
        stop = start + size
        if total is not None:
            stop = min(stop, start - start % length + length, total)
        yield range(start, stop)
        start = stop


def _read_items(
    source: Source, batcher: Batcher, ranges: Iterable[range], seed: int | None
) -> Iterator[Item]:
    """With a `seed`, the positions are those of the training order, and otherwise indices."""
    order = None if seed is None else training_order(source, seed)
    needs_seeds = augments(source) or traits_of(source).generators

    def request(batch: range) -> Request:
        positions, real = batcher.choose(batch.start, batch.stop)
        if order is None or seed is None:
            return Request(list(positions), None, real, batch.stop)
        if isinstance(positions, range):
            indices = order.indices(positions.start, positions.stop).tolist()
        else:
            rows = np.subtract(positions, batch.start)
            indices = order.indices(batch.start, batch.stop)[rows].tolist()
        if not needs_seeds:
            return Request(indices, None, real, batch.stop)
        seeds = [(seed, p // order.length, i) for p, i in zip(positions, indices, strict=True)]
        return Request(indices, seeds, real, batch.stop)

    if isinstance(source, Wrapper) and hasattr(source, "read_in_workers"):
        results = source.read_in_workers(map(request, ranges))
    else:
        results = ((r, read_fields(source, r.indices, r.seeds)) for r in map(request, ranges))
    for each, fields in results:
        yield batcher.item(fields, each.indices, each.real, each.position)


def training_order(source: Any, seed: int) -> Any:
    """Returns an object with `indices(start, stop)`, and `length`, the positions in one epoch."""
    if callable(own := getattr(source, "training_order", None)):
        return own(seed)
    weights = _sample_weights(source)
    return Shuffled(len(source), seed) if weights is None else Sampled(weights, seed)


def identify_weights(source: Any) -> dict[str, str]:
    """Returns what a train set's `sample_weights` add to its identity."""
    weights = _sample_weights(source)
    return {} if weights is None else {"sample_weights": wire.digest(weights)}


def _sample_weights(source: Any) -> np.ndarray | None:
    if (given := getattr(source, "sample_weights", None)) is None:
        return None
    weights = to_numpy(given)
    if weights.shape != (len(source),) or not wire.is_numeric(weights.dtype):
        raise UsageError(
            f"sample_weights must be an array with one number for each of the {len(source):,} "
            "examples. For weights by class, use class_weights[labels]."
        )
    weights = weights.astype(np.float64)
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise UsageError(
            f"sample_weights[{bad[0]}] is {weights[bad[0]]}. Weights must be finite, and 0 or more."
        )
    if not weights.any():
        raise UsageError("All of sample_weights are 0. Give some examples a weight above 0.")
    return weights


class Sampled:
    """Draws with replacement, in proportion to the weights."""

    length = 1  # an example may come again at any time, so each position has its own random numbers

    def __init__(self, weights: np.ndarray, seed: int) -> None:
        sums = np.cumsum(weights / weights.max())
        self._bounds, self._key = sums / sums[-1], _mix(np.array([seed], np.uint64))

    def indices(self, start: int, stop: int) -> np.ndarray:
        bits = _mix(_mix(np.arange(start, stop, dtype=np.uint64)) + self._key)
        return np.searchsorted(self._bounds, (bits >> np.uint64(11)) * 2.0**-53, side="right")


class Shuffled:
    """Epoch after epoch, each in an order of its own, in memory that doesn't grow with the data."""

    def __init__(self, length: int, seed: int) -> None:
        self.length = length
        self._seed = np.uint64(seed)
        self._half = np.uint64(max(2, -(-(length - 1).bit_length() // 2)))
        self._start = 0
        self._block = np.empty(0, np.int64)

    def indices(self, start: int, stop: int) -> np.ndarray:
        if not self._start <= start <= stop <= self._start + len(self._block):
            positions = np.arange(start, max(stop, start + _BLOCK), dtype=np.uint64)
            self._start, self._block = start, self._permute(positions)
        return self._block[start - self._start : stop - self._start]

    def _permute(self, positions: np.ndarray) -> np.ndarray:
        epochs, values = np.divmod(positions, np.uint64(self.length))
        keys = _mix(_mix(epochs) + self._seed)
        # The cipher permutes a power of four. Applying it until a value falls in range permutes
        # the range.
        todo = np.arange(len(values))
        while len(todo):
            values[todo] = self._feistel(values[todo], keys[todo])
            todo = todo[values[todo] >= self.length]
        return values.astype(np.int64)

    def _feistel(self, values: np.ndarray, keys: np.ndarray) -> np.ndarray:
        low = (np.uint64(1) << self._half) - np.uint64(1)
        left, right = values >> self._half, values & low
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_mix(right + keys + np.uint64(turn << 32)) & low)
        return (left << self._half) | right


def _mix(x: np.ndarray) -> np.ndarray:
    """Applies the output function of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x ^ (x >> np.uint64(31))
