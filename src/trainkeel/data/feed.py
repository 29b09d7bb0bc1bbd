"""A run's batches, and its position in them, for indexed sources and streams alike."""

import logging
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from trainkeel.base import faults, wire
from trainkeel.base.errors import UsageError
from trainkeel.base.tree import leaves, map_leaves
from trainkeel.cluster.peers import Peers
from trainkeel.data.batches import (
    Item,
    Layout,
    OnDemand,
    batch_ranges,
    eval_batches,
    train_batches,
    training_order,
)
from trainkeel.data.inspection import version_of
from trainkeel.data.reading import augments, check_labels, collates, read, traits_of, warn_if_sorted
from trainkeel.data.source import Batch, Data, identify
from trainkeel.data.stream import Stream
from trainkeel.data.workers import InWorkers

log = logging.getLogger(__name__)
MOST_JOINED_STEPS = 500
LARGEST_SET_BYTES = 8 * 2**30
EXAMPLES_A_READ, EXAMPLES_READ_TWICE = 4096, 256


def count_steps(source: Any, epochs: float, batch_size: int, step: int, saved: Any) -> int:
    """Returns the step at which `epochs` are over, for a run that is at `step` and `saved`."""
    if isinstance(source, Stream):
        raise UsageError("A stream has no epochs. Set train.epochs=null, and train.steps.")
    length, (used, total) = len(source), _used_and_total(source, epochs, saved)
    if total is None:
        return math.ceil(round(epochs * length / batch_size, 9))
    if used > total:
        raise UsageError(
            f"This run has already trained for {used / length:g} epochs, past the {epochs:g} asked "
            "for. Raise train.epochs."
        )
    return step + sum(1 for _ in batch_ranges(used, batch_size, length, total))


def _used_and_total(source: Any, epochs: float | None, saved: Any) -> tuple[int, int | None]:
    """Returns the examples that a run has used, and those in `epochs`, or None for full batches.

    A position that was saved as a bare number is that of a run whose batches are all full.
    """
    if isinstance(saved, list):
        raise UsageError("The train set was a stream before. Use a new run.dir.")
    used = saved if isinstance(saved, int) else saved["examples"]
    if epochs is None or (isinstance(saved, int) and saved > 0):
        return used, None
    return used, math.ceil(round(epochs * len(source), 6))


class TrainFeed:
    def __init__(
        self,
        data: Data,
        layout: Layout,
        seed: int,
        peers: Peers,
        saved: Any,
        epochs: float | None = None,
    ) -> None:
        """`saved` is what `position_to_save` gave, or 0 at the start of a run."""
        self._data, self._layout, self._seed, self._peers = data, layout, seed, peers
        self._stream = stream = data.train if isinstance(data.train, Stream) else None
        if stream and stream.first_empty_rank is not None:
            raise UsageError(f"The train stream is empty on rank {stream.first_empty_rank}.")
        if stream and stream.divided and layout.batch_size < layout.ranks:
            raise UsageError("Each rank has its own stream: raise train.batch_size to one a rank.")
        if layout.microbatches > 1 and (rowless := traits_of(data.train).padding.rowless):
            raise UsageError(
                f"collate gives {min(rowless)} with no row for each example, so the batch can't "
                "be cut into parts. Set train.microbatches=1, and train.slices=null."
            )
        self.position: Any  # the loop sets it to each item's as it uses that item
        if stream:
            self.position, self._total = stream.position_from(saved), None
        else:
            self.position, self._total = _used_and_total(data.train, epochs, saved)
        self._overruns_epochs = epochs is not None and self._total is None

    def items(self, steps: range) -> Iterator[Item]:
        return _on_demand_if_random(self._data.train, self._items(steps, self.position))

    @property
    def mismatch(self) -> str | None:
        """Why a stream didn't come back to its position on this rank. Known by the first item."""
        return self._stream.mismatch if self._stream else None

    @property
    def can_seek(self) -> bool:
        return self._stream is None

    def look_at(self, step: int, ahead: int) -> tuple[Item, list[int]]:
        """Returns the item that is `ahead` batches past the next, and its real rows' indices."""
        position = self.position
        for batch in islice(self._ranges(), ahead) if self.can_seek else ():
            position = batch.stop
        item = next(self._items(range(step, step + 1), position))
        return item, item.index[item.batch["mask"] > 0].tolist()

    def origin(self, index: int) -> str | None:
        origin = getattr(self._data.train, "origin", None)
        return str(origin(index)) if callable(origin) else None

    def position_to_save(self) -> Any:
        """Returns plain data for rank 0 to save. All ranks must call this."""
        if self._stream:
            return self._stream.position_to_save(self.position)
        return self.position if self._overruns_epochs else {"examples": self.position}

    def _items(self, steps: range, position: Any) -> Iterator[Item]:
        source, layout, classes = self._data.train, self._layout, self._data.num_classes
        if self._stream:
            items = source.batches(layout, position, None, classes)
        else:
            items = train_batches(source, layout, steps, position, self._seed, classes, self._total)
        for step in steps:
            faults.trip("read", step)
            if (item := next(items, None)) is None:  # only a stream ends
                if source.divided or self._peers.rank == 0:
                    whose = "This rank's" if source.divided else "The"
                    log.warning(f"{whose} train stream has examples only up to step {step - 1}.")
                return
            yield item

    def _ranges(self) -> Iterator[range]:
        size, length = self._layout.batch_size, len(self._data.train)
        return batch_ranges(self.position, size, length, self._total)


class EvalFeed:
    """Gives each example once. A position counts examples, or is a stream's own."""

    def __init__(
        self, source: Any, layout: Layout, max_examples: int | None, num_classes: int | None
    ) -> None:
        self._source, self._settings = source, (max_examples, num_classes)
        self._stream = stream = source if isinstance(source, Stream) else None
        self._layout = layout
        self.filler = stream.filler(layout) if stream else None
        if max_examples and num_classes and not stream and layout.rank == 0:
            warn_if_sorted(source, max_examples, "evaluator.max_examples")

    def identity(self) -> Any:
        if stream := self._stream:
            return [stream.identity, stream.beginning, stream.parts]
        return identify(self._source) | version_of(self._source)

    def items(self, position: Any = 0) -> Iterator[Item]:
        if self._stream:
            items = self._stream.batches(self._layout, position, *self._settings)
        else:
            items = eval_batches(self._source, self._layout, position, *self._settings)
        return _on_demand_if_random(self._source, items)

    def position_to_save(self, position: Any) -> Any:
        """All ranks must call this."""
        return self._stream.position_to_save(position) if self._stream else position

    def position_from(self, saved: Any) -> Any:
        return self._stream.position_from(saved) if self._stream else saved


def _on_demand_if_random(source: Any, items: Iterator[Item]) -> Iterator[Item]:
    draws_here = traits_of(source).generators and not isinstance(source, InWorkers)
    return OnDemand(items) if draws_here else items


class ResidentFeed(TrainFeed):
    """For a train set that stays on the device. An item's batch is `{"rows": indices}`.

    It has one line of indices for each of the item's steps. In a short batch, those that pad it
    count from the end of the set, and so are negative.
    """

    def read_whole(self) -> tuple[Batch, np.ndarray]:
        """Returns every example, stacked, and the mask that every batch has."""
        source = self._data.train
        if self._stream:
            raise _not_on_device("can't hold a stream")
        if collates(source):
            raise _not_on_device("can't call a source's collate")
        if len(source) >= 2**31:
            raise _not_on_device(f"can't hold {len(source):,} examples")
        first = read(source, [0])
        size = len(source) * sum(array.nbytes for _, array in leaves(first))
        if size > LARGEST_SET_BYTES:
            limit = f"{LARGEST_SET_BYTES >> 30} GiB"
            raise _not_on_device(f"takes up to {limit}, and this train set has {size / 2**30:,.1f}")
        whole = map_leaves(lambda _, a: np.empty((len(source), *a.shape[1:]), a.dtype), first)
        for start in range(0, len(source), EXAMPLES_A_READ):
            indices = list(range(start, min(start + EXAMPLES_A_READ, len(source))))
            check_labels(part := read(source, indices), indices, self._data.num_classes)
            if _dtypes_and_shapes(part) != _dtypes_and_shapes(first):
                raise _not_on_device(
                    f"needs examples of one shape and type, but example {start} has "
                    f"{_dtypes_and_shapes(part)}, and the first {_dtypes_and_shapes(first)}"
                )
            for (_, array), (_, rows) in zip(leaves(whole), leaves(part), strict=True):
                array[start : start + len(rows)] = rows
        if _is_random(source):
            raise _not_on_device(
                "reads each example once, but this source augments them or draws random numbers"
            )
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
        """Returns the first `steps` of the item, and the rest."""
        rows, index = item.batch["rows"], item.index
        later = int(np.count_nonzero(rows[steps:, : self._layout.batch_size] >= 0))
        head = Item({"rows": rows[:steps]}, item.position - later, steps=steps, index=index[:steps])
        rest = Item(
            {"rows": rows[steps:]}, item.position, steps=item.steps - steps, index=index[steps:]
        )
        return head, rest


def _not_on_device(problem: str) -> UsageError:
    return UsageError(f"train.data_on_device {problem}. Set it to false.")


def _is_random(source: Any) -> bool:
    """For a source that has been read whole. A generator made at each read shows in a second."""
    if augments(source) or ((generators := traits_of(source).generators) and generators.drawn):
        return True
    indices = list(range(min(len(source), EXAMPLES_READ_TWICE)))
    return wire.digest(read(source, indices)) != wire.digest(read(source, indices))


def _dtypes_and_shapes(batch: Batch) -> Any:
    return map_leaves(lambda _, array: f"{array.dtype}{list(array.shape[1:])}", batch)
