"""This rank's slice of each global batch, padded and masked to one number of rows."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from trainkeel.base import faults
from trainkeel.data.fields import Fields, Texts, Whole, map_arrays
from trainkeel.data.narrowing import narrow
from trainkeel.data.order import training_order
from trainkeel.data.reading import Request, augments, check_labels, collates, read_fields
from trainkeel.data.source import Batch, Source
from trainkeel.data.traits import traits_of

log = logging.getLogger(__name__)

MANY_SHAPES = 20


class Item(NamedTuple):
    batch: Batch
    position: Any  # where to start so that the next batch follows
    texts: Texts | None = None  # of this rank's real rows
    own_shapes: bool = False  # this rank collated it alone, so the others' shapes may differ
    new_shape: bool = False  # the step will compile for it, on all ranks
    steps: int = 1  # more only where the data is on the device: see resident.py
    # Each row's place in its set, as long as the mask. With the data on the device, a line a step.
    index: Any = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Layout:
    """How a global batch is divided. Real rows come first, in rank order, and padding last."""

    batch_size: int
    rank: int = 0
    ranks: int = 1
    multiple: int = 1  # a rank's rows must divide by this: its devices times the microbatches
    microbatches: int = 1

    @property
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
        """The positions to read, and how many of this rank's rows are real."""
        first, last = self._layout.share(start, stop)
        # A rank with no share still needs one example, as the pattern for its padding.
        chosen, rows = range(first, last) or range(start, start + 1), self._layout.rows
        if not self._collates:
            return chosen, last - first
        if self._global:
            chosen, rows = range(start, stop), rows * self._layout.ranks
        # Only `collate` knows how rows are joined, so it gets those that pad the batch too.
        return [chosen[row % len(chosen)] for row in range(rows)], last - first

    def item(self, fields: Fields, indices: Sequence[int], real: int, position: Any) -> Item:
        batch, first = narrow(fields[0], self._source), 0
        if self._global:
            first = self._layout.rank * self._layout.rows
        texts = {name: text[first : first + real] for name, text in fields[1].items()}
        index = np.array(indices[first : first + self._layout.rows], np.int64)
        if not self._collates:
            check_labels(batch, indices, self._num_classes)
            if real < self._layout.rows:
                index = np.resize(index, self._layout.rows)
            return Item(self._layout.pad(batch, real), position, texts, index=index)

        def has_rows(name: str, array: Any) -> bool:
            rowless = name in self._traits.padding.rowless or not isinstance(array, np.ndarray)
            return not rowless and array.shape[:1] == (len(indices),)

        def own(name: str, array: np.ndarray) -> np.ndarray:
            rows = slice(first, first + self._layout.rows)
            return array[rows] if has_rows(name, array) else array.view(Whole)

        # Negative labels within a row, such as -100, are padding.
        labels = {k: batch[k] for k in ("label", "targets") if has_rows(k, batch.get(k))}
        labels = {k: v if v.ndim == 1 else np.maximum(v, 0) for k, v in labels.items()}
        check_labels(labels, indices, self._num_classes)
        if not self._global:
            batch = self._layout.masked(batch, real)
            return Item(batch, position, texts, own_shapes=True, index=index)
        batch = map_arrays(own, self._traits.padding.extend(batch, self._traits.buckets or ()))
        is_new = self._is_new(batch)
        batch = self._layout.masked(batch, real)
        return Item(batch, position, texts, new_shape=is_new, index=index)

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
    batcher = Batcher(source, layout, num_classes)
    ranges = islice(batch_ranges(position, layout.batch_size, len(source), total), len(steps))
    items = _items(source, _shuffled(source, batcher, ranges, seed), batcher)
    for step in steps:
        faults.trip("read", step)
        yield next(items)


def eval_batches(
    source: Source,
    layout: Layout,
    position: int = 0,
    max_examples: int | None = None,
    num_classes: int | None = None,
) -> Iterator[Item]:
    """Each example once, in order."""
    total = min(len(source), max_examples or len(source))
    batcher = Batcher(source, layout, num_classes)
    return _items(source, _in_order(batcher, range(position, total, layout.batch_size)), batcher)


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


def _shuffled(
    source: Source, batcher: Batcher, ranges: Iterable[range], seed: int
) -> Iterator[Request]:
    order = training_order(source, seed)
    seeded = augments(source) or traits_of(source).generators
    for batch in ranges:
        positions, real = batcher.choose(batch.start, batch.stop)
        if isinstance(positions, range):
            indices = order.indices(positions.start, positions.stop).tolist()
        else:
            rows = np.subtract(positions, batch.start)
            indices = order.indices(batch.start, batch.stop)[rows].tolist()
        seeds = None
        if seeded:
            seeds = [(seed, p // order.length, i) for p, i in zip(positions, indices, strict=True)]
        yield Request(indices, seeds, real, batch.stop)


def _in_order(batcher: Batcher, starts: range) -> Iterator[Request]:
    for start in starts:
        end = min(start + starts.step, starts.stop)
        positions, real = batcher.choose(start, end)
        yield Request(list(positions), None, real, end)


def _items(source: Source, requests: Iterator[Request], batcher: Batcher) -> Iterator[Item]:
    if in_workers := getattr(type(source), "read_in_workers", None):
        answers = in_workers(source, requests)
    else:
        answers = ((r, read_fields(source, r.indices, r.seeds)) for r in requests)
    for request, fields in answers:
        yield batcher.item(fields, request.indices, request.real, request.position)
