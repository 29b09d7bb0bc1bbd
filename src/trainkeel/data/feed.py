"""A run's batches, and its position in them, for indexed sources and streams alike."""

import logging
from collections.abc import Iterator
from typing import Any

from trainkeel.base import faults
from trainkeel.base.errors import UsageError
from trainkeel.cluster.peers import Peers
from trainkeel.data.batches import Item, Layout, eval_batches, train_batches, training_order
from trainkeel.data.fingerprint import identify
from trainkeel.data.libraries import version_of
from trainkeel.data.prefetch import OnDemand
from trainkeel.data.reading import warn_if_sorted
from trainkeel.data.source import Data
from trainkeel.data.stream import Stream
from trainkeel.data.traits import traits_of
from trainkeel.data.workers import InWorkers

log = logging.getLogger(__name__)


class TrainFeed:
    def __init__(self, data: Data, layout: Layout, seed: int, peers: Peers, saved: Any) -> None:
        """`saved` is what `position_to_save` gave, or 0 at the start of a run."""
        self._data, self._layout, self._seed, self._peers = data, layout, seed, peers
        self._stream = stream = data.train if isinstance(data.train, Stream) else None
        if stream and stream.first_empty_rank is not None:
            raise UsageError(f"The train stream is empty on rank {stream.first_empty_rank}.")
        if stream and stream.divided and layout.batch_size < layout.ranks:
            raise UsageError("Each rank has its own stream: raise train.batch_size to one a rank.")
        if not (stream or isinstance(saved, int)):
            raise UsageError("The train set was a stream before. Use a new run.dir.")
        if layout.microbatches > 1 and (rowless := traits_of(data.train).padding.rowless):
            raise UsageError(
                f"collate gives {min(rowless)} with no row for each example, so the batch can't "
                "be cut into microbatches. Set train.microbatches=1."
            )
        # The loop sets it to each item's as it uses that item.
        self.position = stream.position_from(saved) if stream else saved

    def items(self, steps: range) -> Iterator[Item]:
        data = self._data
        if self._stream:
            items = self._streamed(self._stream, steps, self.position)
        else:
            items = train_batches(
                data.train, self._layout, steps, self.position, self._seed, data.num_classes
            )
        return _kept_from_steps(data.train, items)

    @property
    def mismatch(self) -> str | None:
        """Why a stream didn't come back to its position on this rank. Known by the first item."""
        return self._stream.mismatch if self._stream else None

    @property
    def can_seek(self) -> bool:
        return self._stream is None

    def look_at(self, step: int, ahead: int) -> tuple[Item, list[int]]:
        """The item that is `ahead` batches past the next, and the indices of its real rows."""
        layout, data = self._layout, self._data
        if self._stream:
            item, used = next(self.items(range(step, step + 1))), (self.position or [0])[0]
            first = used + (0 if self._stream.divided else layout.share(0, layout.batch_size)[0])
            return item, list(range(first, first + int(item.batch["mask"].sum())))
        start, steps = self.position + ahead * layout.batch_size, range(step, step + 1)
        (item,) = train_batches(data.train, layout, steps, start, self._seed, data.num_classes)
        first, stop = layout.share(start, start + layout.batch_size)
        return item, training_order(data.train, self._seed).indices(first, stop).tolist()

    def origin(self, index: int) -> str | None:
        origin = getattr(self._data.train, "origin", None)
        return str(origin(index)) if callable(origin) else None

    def position_to_save(self) -> Any:
        """Plain data, for rank 0 to save. All ranks must call this."""
        return self._stream.position_to_save(self.position) if self._stream else self.position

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
