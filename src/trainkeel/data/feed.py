"""A run's batches, and its position in them, for indexed sources and streams alike."""

import logging
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainkeel.base import faults
from trainkeel.base.errors import UsageError
from trainkeel.cluster.peers import Peers
from trainkeel.data.batches import Item, Layout, batch_ranges, eval_batches, train_batches
from trainkeel.data.fingerprint import identify
from trainkeel.data.libraries import version_of
from trainkeel.data.prefetch import OnDemand
from trainkeel.data.reading import warn_if_sorted
from trainkeel.data.source import Data
from trainkeel.data.stream import Stream
from trainkeel.data.traits import traits_of
from trainkeel.data.workers import InWorkers

log = logging.getLogger(__name__)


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
    in_this_epoch = min(-used % length, total - used)
    whole, rest = divmod(total - used - in_this_epoch, length)
    first, each, last = (-(-count // batch_size) for count in (in_this_epoch, length, rest))
    return step + first + whole * each + last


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
                "be cut into microbatches. Set train.microbatches=1."
            )
        self.position: Any  # the loop sets it to each item's as it uses that item
        if stream:
            self.position, self._total = stream.position_from(saved), None
        else:
            self.position, self._total = _used_and_total(data.train, epochs, saved)
        self._overruns_epochs = epochs is not None and self._total is None

    def items(self, steps: range) -> Iterator[Item]:
        return _kept_from_steps(self._data.train, self._items(steps, self.position))

    @property
    def mismatch(self) -> str | None:
        """Why a stream didn't come back to its position on this rank. Known by the first item."""
        return self._stream.mismatch if self._stream else None

    @property
    def can_seek(self) -> bool:
        return self._stream is None

    def look_at(self, step: int, ahead: int) -> tuple[Item, list[int]]:
        """The item that is `ahead` batches past the next, and the indices of its real rows."""
        position = self.position
        for batch in islice(self._ranges(), ahead) if self.can_seek else ():
            position = batch.stop
        item = next(self._items(range(step, step + 1), position))
        return item, item.index[item.batch["mask"] > 0].tolist()

    def origin(self, index: int) -> str | None:
        origin = getattr(self._data.train, "origin", None)
        return str(origin(index)) if callable(origin) else None

    def position_to_save(self) -> Any:
        """Plain data, for rank 0 to save. All ranks must call this."""
        if self._stream:
            return self._stream.position_to_save(self.position)
        return self.position if self._overruns_epochs else {"examples": self.position}

    def _items(self, steps: range, position: Any) -> Iterator[Item]:
        if self._stream:
            return self._streamed(self._stream, steps, position)
        source, classes = self._data.train, self._data.num_classes
        return train_batches(
            source, self._layout, steps, position, self._seed, classes, self._total
        )

    def _ranges(self) -> Iterator[range]:
        size, length = self._layout.batch_size, len(self._data.train)
        return batch_ranges(self.position, size, length, self._total)

    def _streamed(self, stream: Stream, steps: range, position: Any) -> Iterator[Item]:
        items = stream.batches(self._layout, position, None, self._data.num_classes)
        for step in steps:
            faults.trip("read", step)
            if (item := next(items, None)) is None:
                if stream.divided or self._peers.rank == 0:
                    whose = "This rank's" if stream.divided else "The"
                    log.warning(f"{whose} train stream has examples only up to step {step - 1}.")
                return
            yield item


class EvalFeed:
    """Each example once. A position counts examples, or is a stream's own."""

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
        return _kept_from_steps(self._source, items)

    def position_to_save(self, position: Any) -> Any:
        """All ranks must call this."""
        return self._stream.position_to_save(position) if self._stream else position

    def position_from(self, saved: Any) -> Any:
        return self._stream.position_from(saved) if self._stream else saved


def _kept_from_steps(source: Any, items: Iterator[Item]) -> Iterator[Item]:
    draws_here = traits_of(source).generators and not isinstance(source, InWorkers)
    return OnDemand(items) if draws_here else items
