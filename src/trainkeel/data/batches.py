"""This rank's slice of each global batch, padded and masked to one fixed size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainkeel import faults
from trainkeel.data.order import Shuffled
from trainkeel.data.reading import check_labels, read
from trainkeel.data.source import Batch, Source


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
    order = Shuffled(len(source), seed)
    for step in steps:
        faults.trip("read", step)
        first, stop = layout.share(position, position + layout.batch_size)
        # A rank with no share still needs one example, as the pattern for its padding.
        positions = range(first, stop) or range(position, position + 1)
        indices = order.indices(positions.start, positions.stop).tolist()
        seeds = None
        if hasattr(source, "augment"):
            seeds = [(seed, p // order.length, i) for p, i in zip(positions, indices, strict=True)]
        batch = read(source, indices, seeds)
        check_labels(batch, indices, num_classes)
        position += layout.batch_size
        yield Item(layout.pad(batch, stop - first), position)


def eval_batches(
    source: Source,
    layout: Layout,
    position: int = 0,
    max_examples: int | None = None,
    num_classes: int | None = None,
) -> Iterator[Item]:
    """Each example once, in order."""
    total = min(len(source), max_examples or len(source))
    for start in range(position, total, layout.batch_size):
        end = min(start + layout.batch_size, total)
        first, stop = layout.share(start, end)
        indices = list(range(first, stop)) or [start]
        batch = read(source, indices)
        check_labels(batch, indices, num_classes)
        yield Item(layout.pad(batch, stop - first), end)
