"""Streams: examples in an order of their own, of unknown number, with a position to save.

A stream that is the same on every rank is read whole by each, which keeps its slice of every batch.
Its position then fits any number of ranks. A stream that the ranks have divided among themselves
has one position a rank, and so holds only for that number. These are data ranks: processes that
share one must be given the same stream.
"""

import copy
import itertools
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from trainkeel.base import wire
from trainkeel.base.errors import UsageError, describe
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.data.batches import Batcher, Item, Layout
from trainkeel.data.fields import map_arrays
from trainkeel.data.narrowing import narrow
from trainkeel.data.reading import ExampleError, assemble, collates, example_fields
from trainkeel.data.source import Batch
from trainkeel.data.traits import Traits

log = logging.getLogger(__name__)

COMPARED = 16  # first examples, by which the ranks tell whether they have the same stream
ENDED = "ended"  # the position of a rank that has no more
_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))


class Stream:
    def __init__(
        self, source: Any, name: str, peers: Peers, keep_dtypes: Collection[str] = ()
    ) -> None:
        """All ranks must call this. The stream's present position counts as its start."""
        self._source, self._name, self._peers = source, name, peers
        self.keep_dtypes, self.probed_traits = keep_dtypes, Traits()
        for shared in ("collate", "max_length", "length_buckets", "host_stats"):
            if hasattr(source, shared):
                setattr(self, shared, getattr(source, shared))
        self._start: bytes | None = None
        self.can_go_back = True
        head, example = collective_call(peers, f"opening the {name} stream", self._try_out)
        own = str(source.fingerprint()) if hasattr(source, "fingerprint") else None
        found = peers.collect_by_data_rank("comparing streams", (head, own))
        differ, self.beginning, fingerprint, self.first_empty_rank = rank_zero_call(
            peers, "comparing streams", lambda: _compared(found)
        )
        if head is None and not differ:
            raise UsageError(f"The {name} set is empty. Check the data config.")
        self.divided = peers.data.size > 1 and getattr(source, "per_rank", differ)
        self.parts = peers.data.size if self.divided else 1
        if differ:
            self._check_division(head)
        self.example = narrow(peers.fold("a stream's example", example, lambda a, b: a or b), self)
        self.identity = {"examples": "streamed", "fingerprint": fingerprint}
        if peers.data.size > 1:
            how = "has its own part of" if self.divided else "reads, and keeps its slice of,"
            log.info(f"Each rank {how} the {name} stream.")

    def first(self, count: int) -> list[Any]:
        examples = self._take(self._open(None)[0], count, 0)
        self._rewind()
        return examples

    def batches(
        self, layout: Layout, position: Any, limit: int | None, num_classes: int | None
    ) -> Iterator[Item]:
        """From `position`, which is 0 or an item's, until `limit` examples have been read."""
        if position == ENDED:
            return
        count, state = position or (0, None)
        size = layout.batch_size
        if self.divided:
            size, limit = max(1, self._part(size)), limit and self._part(limit)
            layout = replace(layout, batch_size=layout.rows, rank=0, ranks=1)
        batcher, (examples, where) = Batcher(self, layout, num_classes), self._open(state)
        while wanted := size if limit is None else min(size, limit - count):
            if not (taken := self._take(examples, wanted, count)):
                break
            rows, real = batcher.choose(0, len(taken))
            indices = [count + row for row in rows]
            # An example may fill several rows, and `collate` may change the dict that it gets.
            fields = assemble(self, [copy.copy(taken[row]) for row in rows], indices)
            count += len(taken)
            # Some streams start again once they have ended, so an end is never asked for twice.
            ended = len(taken) < wanted
            item = batcher.item(fields, indices, real, ENDED if ended else (count, where()))
            if self.divided:  # the parts take turns, so that no two examples have one number
                item = item._replace(index=item.index * self.parts + self._peers.data.rank)
            yield item
            if ended:
                break
        self._rewind()

    def filler(self, layout: Layout) -> Item | None:
        """What a rank evaluates while the others still have examples."""
        if not self.divided:
            return None
        index = np.zeros(layout.rows, np.int64)
        if collates(self) and (first := self.first(1)):
            batch, _ = assemble(self, [copy.copy(first[0]) for _ in range(layout.rows)], ())
            return Item(layout.masked(narrow(batch, self), 0), ENDED, index=index)
        return Item(layout.pad(self.example, 0), ENDED, index=index)

    def position_to_save(self, position: Any) -> list[Any]:
        """All ranks must call this. Only rank 0, which saves it, gets every part."""
        if not self.divided:
            return [position]
        return self._peers.collect_by_data_rank("stream positions", position)

    def position_from(self, saved: Any) -> Any:
        if saved == 0:
            return 0
        if not isinstance(saved, list):
            raise UsageError(f"The {self._name} set wasn't a stream before. Use a new run.dir.")
        if len(saved) != self.parts:
            raise UsageError(
                f"The {self._name} stream was saved in {len(saved)} parts, and is now in "
                f"{self.parts}. A stream that the ranks divide can't be divided anew: "
                "continue with the number of processes that the run had, or use a new run.dir."
            )
        return saved[self._peers.data.rank if self.divided else 0]

    def _check_division(self, head: str | None) -> None:
        """If each rank shuffles the whole stream with no seed, it looks sharded but isn't."""
        problem = f"The {self._name} stream begins differently on each rank"
        if not self.divided:
            raise UsageError(f"{problem}, though per_rank is false. Give its shuffle a fixed seed.")
        if hasattr(self._source, "per_rank"):
            return
        mend = "If your code divides it, set its per_rank = True. If not, give it a fixed seed."
        again = collective_call(self._peers, f"reopening the {self._name} stream", self._head)
        if self._peers.fold("streams that change", again != head, max):
            raise UsageError(f"{problem}, and each time it is opened. {mend}")
        if self._peers.rank == 0:
            log.warning(f"{problem}, so it is taken to be divided among them. {mend}")

    def _head(self) -> str | None:
        examples, _ = self._open(None)
        first = self._take(examples, 1, 0)
        head = (
            wire.digest([assemble(self, first, [0])[0], self._digest(examples)]) if first else None
        )
        self._rewind()
        return head

    def _part(self, total: int) -> int:
        return len(range(self._peers.data.rank, total, self.parts))

    def _open(self, state: bytes | None) -> tuple[Iterator[Any], Callable[[], bytes]]:
        """The examples from `state` on, and a function that gives the state reached."""
        if methods := _state_methods(self._source):
            self._start = self._start or self._encoded(methods[0]())
            methods[1](wire.decode(state or self._start))
            examples = iter(self._source)
        elif methods := _state_methods(examples := iter(self._source)):
            if state:
                methods[1](wire.decode(state))
        else:
            raise UsageError(
                f"The {self._name} set, a {type(self._source).__name__}, needs __len__ and "
                "__getitem__; or, as a stream, state_dict and load_state_dict, or Grain's iterator."
            )
        return examples, lambda: self._encoded(methods[0]())

    def _rewind(self) -> None:
        if self._start and (methods := _state_methods(self._source)):
            methods[1](wire.decode(self._start))

    def _encoded(self, state: Any) -> bytes:
        try:
            return wire.encode(state)
        except TypeError as error:
            raise UsageError(f"The {self._name} stream's state can't be saved: {error}.") from None

    def _try_out(self) -> tuple[str | None, Batch]:
        """A digest of the first examples, and the very first."""
        examples, where = self._open(None)
        if not (first := self._take(examples, 1, 0)):
            return None, {}
        example, state = assemble(self, first, [0])[0], where()
        following = self._digest(examples)
        self.can_go_back = self._digest(self._open(state)[0]) == following
        if not self.can_go_back:
            log.warning(
                f"The {self._name} stream gives other examples once its state is loaded, so a "
                "resume won't be exact. Its state must be that after the last example it gave, "
                "with any random generator or shuffle buffer."
            )
        self._rewind()
        return wire.digest([example, following]), example

    def _take(self, examples: Iterator[Any], count: int, first: int) -> list[Any]:
        """Each is copied at once, since a stream may fill one buffer again and again."""
        taken: list[Any] = []
        copied: Any = copy.deepcopy if collates(self) else _copied
        try:
            for example in itertools.islice(examples, count):
                taken.append(copied(example))
        except Exception as error:
            raise ExampleError(first + len(taken), describe(error)) from error
        return taken

    def _digest(self, examples: Iterator[Any]) -> str:
        taken = self._take(examples, COMPARED - 1, 1)
        return wire.digest(assemble(self, taken, ()) if taken and collates(self) else taken)


def _compared(found: list[tuple[str | None, str | None]]) -> list[Any]:
    """Whether the ranks' heads differ, one digest of them, one fingerprint, and an empty rank."""
    heads, prints = zip(*found, strict=True)
    differ = len(set(heads)) > 1
    beginning = [wire.digest(heads) if differ else heads[0]]
    fingerprint = prints[0] if len(set(prints)) == 1 else wire.digest(prints)
    return [differ, beginning, fingerprint, heads.index(None) if None in heads else None]


def _state_methods(holder: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    for get, put in _METHODS:
        if hasattr(holder, get) and hasattr(holder, put):
            return getattr(holder, get), getattr(holder, put)
    return None


def _copied(example: Any) -> dict[str, Any]:
    arrays, texts = example_fields(example)
    return map_arrays(lambda _, array: array.copy(), arrays) | texts
