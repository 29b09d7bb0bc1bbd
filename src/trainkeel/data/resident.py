"""A train set that stays on the device, so that a batch is only its examples' indices."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from trainkeel.base import faults, wire
from trainkeel.base.errors import UsageError
from trainkeel.base.tree import leaves, map_leaves
from trainkeel.data.batches import Item
from trainkeel.data.feed import TrainFeed
from trainkeel.data.order import training_order
from trainkeel.data.reading import augments, check_labels, collates, read
from trainkeel.data.source import Batch
from trainkeel.data.traits import traits_of

MOST_JOINED_STEPS = 500
LARGEST_SET_BYTES = 8 * 2**30
EXAMPLES_A_READ, EXAMPLES_READ_TWICE = 4096, 256
VARIES = "reads each example once, but this source augments them or draws random numbers"


class ResidentFeed(TrainFeed):
    """An item's batch is `{"rows": indices}`, with one line of indices for each of its steps.

    In a short batch, the rows that pad it count from the end of the set, and so are negative.
    """

    def read_whole(self) -> tuple[Batch, np.ndarray]:
        """Every example, stacked, and the mask that every batch has."""
        source = self._data.train
        if problem := self._obstacle():
            raise UsageError(f"train.data_on_device {problem}. Set it to false.")
        first = read(source, [0])
        size = len(source) * sum(array.nbytes for _, array in leaves(first))
        if size > LARGEST_SET_BYTES:
            raise UsageError(
                f"train.data_on_device takes up to {LARGEST_SET_BYTES >> 30} GiB, and this train "
                f"set has {size / 2**30:,.1f}. Set it to false."
            )
        whole = map_leaves(lambda _, a: np.empty((len(source), *a.shape[1:]), a.dtype), first)
        for start in range(0, len(source), EXAMPLES_A_READ):
            indices = list(range(start, min(start + EXAMPLES_A_READ, len(source))))
            check_labels(part := read(source, indices), indices, self._data.num_classes)
            if _kinds(part) != _kinds(first):
                raise UsageError(
                    "train.data_on_device needs examples of one shape and type, but example "
                    f"{start} has {_kinds(part)}, and the first {_kinds(first)}. Set it to false."
                )
            for (_, array), (_, rows) in zip(leaves(whole), leaves(part), strict=True):
                array[start : start + len(rows)] = rows
        if (generators := traits_of(source).generators) and generators.drawn:
            raise UsageError(f"train.data_on_device {VARIES}. Set it to false.")
        return whole, self._layout.masked(first, self._layout.batch_size)["mask"]

    def items(self, steps: range) -> Iterator[Item]:
        """Items end at round steps, where a logging window is likely to end too."""
        order, ranges = training_order(self._data.train, self._seed), self._ranges()
        step, columns = steps.start, np.arange(self._layout.rows)
        while step < steps.stop:
            count = min(-step % MOST_JOINED_STEPS + 1, steps.stop - step)
            for each in range(step, step + count):
                faults.trip("read", each)
            starts, stops = np.array([(r.start, r.stop) for r in islice(ranges, count)]).T
            first, last, sizes = int(starts[0]), int(stops[-1]), (stops - starts)[:, None]
            index = order.indices(first, last)[starts[:, None] - first + columns % sizes]
            short = (columns >= sizes) & (sizes < self._layout.batch_size)
            rows = np.where(short, index - len(self._data.train), index).astype(np.int32)
            yield Item({"rows": rows}, last, steps=count, index=index)
            step += count

    def split(self, item: Item, steps: int) -> tuple[Item, Item]:
        """The first `steps` of the item, and the rest."""
        rows, rest = item.batch["rows"], item.steps - steps
        later = np.count_nonzero(rows[steps:, : self._layout.batch_size] >= 0)
        head = Item(
            {"rows": rows[:steps]},
            item.position - int(later),
            steps=steps,
            index=item.index[:steps],
        )
        return head, Item(
            {"rows": rows[steps:]}, item.position, steps=rest, index=item.index[steps:]
        )

    def _obstacle(self) -> str | None:
        source = self._data.train
        if self._stream:
            return "can't hold a stream"
        if collates(source):
            return "can't call a source's collate"
        if augments(source) or _varies(source):
            return VARIES
        if len(source) >= 2**31:
            return f"can't hold {len(source):,} examples"
        return None


def _varies(source: Any) -> bool:
    """Whether it makes a generator with no seed at each read, or keeps state between reads."""
    indices = list(range(min(len(source), EXAMPLES_READ_TWICE)))
    return wire.digest(read(source, indices)) != wire.digest(read(source, indices))


def _kinds(batch: Batch) -> Any:
    return map_leaves(lambda _, array: f"{array.dtype}{list(array.shape[1:])}", batch)
