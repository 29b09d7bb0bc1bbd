"""This rank's slice of each global batch, padded and masked to one fixed size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainkeel.base import faults
from trainkeel.data.order import Shuffled
from trainkeel.data.reading import Request, augments, check_labels, read
from trainkeel.data.source import Batch, Source
from trainkeel.data.workers import InWorkers


class Item(NamedTuple):
    batch: Batch
    position: Any  # where to start so that the next batch follows


@dataclass(frozen=True)
class Layout:
    """How a global batch is divided. Real rows come first, in rank order, and padding last."""

    batch_size: int
    rank: int = 0
    ranks: int = 1
    multiple: int = 1  # a rank's rows must divide by this: its devices times the microbatches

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
            batch = {key: array[rows] for key, array in batch.items()}
        mask = np.zeros(self.rows, np.float32)
        mask[:real] = 1
        if "mask" in batch:
            raise ValueError("'mask' is the batch's mask of real rows: give yours another name")
        return batch | {"mask": mask}


def train_batches(
    source: Source,
    layout: Layout,
    steps: range,
    position: int,
    seed: int,
    num_classes: int | None = None,
) -> Iterator[Item]:
    """Full batches that run on across epochs. `position` counts the examples already used."""
    items = _items(
        source, _shuffled(source, layout, len(steps), position, seed), layout, num_classes
    )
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
    return _items(source, _in_order(layout, position, total), layout, num_classes)


def _shuffled(
    source: Source, layout: Layout, count: int, position: int, seed: int
) -> Iterator[Request]:
    order, augmented = Shuffled(len(source), seed), augments(source)
    for _ in range(count):
        first, stop = layout.share(position, position + layout.batch_size)
        # A rank with no share still needs one example, as the pattern for its padding.
        positions = range(first, stop) or range(position, position + 1)
        indices = order.indices(positions.start, positions.stop).tolist()
        seeds = None
        if augmented:
            seeds = [(seed, p // order.length, i) for p, i in zip(positions, indices, strict=True)]
        position += layout.batch_size
        yield Request(indices, seeds, stop - first, position)


def _in_order(layout: Layout, position: int, total: int) -> Iterator[Request]:
    for start in range(position, total, layout.batch_size):
        end = min(start + layout.batch_size, total)
        first, stop = layout.share(start, end)
        yield Request(list(range(first, stop)) or [start], None, stop - first, end)


def _items(
    source: Source, requests: Iterator[Request], layout: Layout, num_classes: int | None
) -> Iterator[Item]:
    if isinstance(source, InWorkers):
        answers = source.read_ahead(requests)
    else:
        answers = ((request, read(source, request.indices, request.seeds)) for request in requests)
    for request, batch in answers:
        check_labels(batch, request.indices, num_classes)
        yield Item(layout.pad(batch, request.real), request.position)
