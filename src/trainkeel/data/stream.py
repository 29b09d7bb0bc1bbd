"""Streams: examples in an order of their own, of unknown number, with a position to save.

A stream that is the same on every rank is read whole by each, which keeps its slice of every batch.
Its position then fits any number of ranks. A stream that the ranks have divided among themselves
has one position a rank, and so holds only for that number. These are data ranks: processes that
share one must be given the same stream.

Many a stream's state is incomplete: Hugging Face's leaves out its shuffle buffer. So a position has
the state from a thousand or more examples earlier, and a digest of the examples since. A resume
reads those again, and if they differ, it reads the stream again from its start.
"""

import copy
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from trainkeel.base import wire
from trainkeel.base.arrays import to_numpy
from trainkeel.base.errors import UsageError, describe
from trainkeel.base.rng import preserve_rng_state, seed_for_example
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.data.batches import Batcher, Item, Layout
from trainkeel.data.fields import Fields, downcast, map_arrays
from trainkeel.data.generators import Generators, States, get_states, global_generators
from trainkeel.data.reading import ExampleError, Traits, assemble, collates, example_fields
from trainkeel.data.source import Batch, may_draw

log = logging.getLogger(__name__)

COMPARED = 16  # first examples, by which the ranks tell whether they have the same stream
STATE_EVERY = 1024  # examples
ENDED = "ended"  # the position of a rank that has no more
_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))


class Position(NamedTuple):
    examples: int  # read so far
    state: bytes | None  # the stream's, as it was `behind` examples earlier. None for its start
    behind: int = 0
    digest: int = 0  # of those examples
    generators: bytes | None = None  # their states, at the same point as the stream's
    head: str | None = None  # the digest of the stream's first examples


START = Position(0, None)


class Stream:
    def __init__(
        self, source: Any, name: str, peers: Peers, keep_dtypes: Collection[str] = (), seed: int = 0
    ) -> None:
        """All ranks must call this. The stream's present position counts as its start."""
        self._source, self._name, self._peers = source, name, peers
        if name == "train" and getattr(source, "sample_weights", None) is not None:
            raise UsageError("A stream has its own order, so remove its sample_weights.")
        for shared in ("collate", "max_length", "length_buckets", "host_stats"):
            if hasattr(source, shared):
                setattr(self, shared, getattr(source, shared))
        self.generators, self.keep_dtypes = Generators(source, name), keep_dtypes
        self.probed_traits = Traits(self.generators if may_draw(source) else None)
        self.mismatch: str | None = None  # why a resume didn't get the examples that the run had
        self._labels: list[Any] = [seed] if name == "train" else []  # for the generators' seeds
        self._start: bytes | None = None
        self._own_start = get_states(self.generators.own)
        head, example = collective_call(peers, f"opening the {name} stream", self._read_head)
        self._head = head
        own = str(source.fingerprint()) if hasattr(source, "fingerprint") else None
        found = peers.collect_by_data_rank("comparing streams", (head, own))
        differ, self.beginning, fingerprint, self.first_empty_rank = rank_zero_call(
            peers, "comparing streams", lambda: _compare_ranks(found)
        )
        if head is None and not differ:
            raise UsageError(f"The {name} set is empty. Check the data config.")
        self.divided = peers.data.size > 1 and getattr(source, "per_rank", differ)
        self.parts = peers.data.size if self.divided else 1
        self._check_beginning(differ)
        if self.divided:
            self._labels.append(peers.data.rank)
        example = peers.fold("a stream's example", example, lambda a, b: a or b)
        self.example = downcast(example, self)
        self.identity = {"examples": "streamed", "fingerprint": fingerprint}
        if peers.data.size > 1:
            how = "has its own part of" if self.divided else "reads, and keeps its slice of,"
            log.info(f"Each rank {how} the {name} stream.")

    def first(self, count: int, start: Position = START) -> list[Any]:
        with self._one_pass():
            return self._open(start).take(count)

    def batches(
        self, layout: Layout, position: Any, limit: int | None, num_classes: int | None
    ) -> Iterator[Item]:
        """From `position`, which is 0 or an item's, until `limit` examples have been read."""
        if position == ENDED:
            return
        size = layout.batch_size
        if self.divided:
            size, limit = max(1, self._part(size)), limit and self._part(limit)
            layout = replace(layout, batch_size=layout.rows, rank=0, ranks=1)
        batcher = Batcher(self, layout, num_classes)
        with self._one_pass():
            reader = self._resume(Position(*position)) if position else self._open(START)
            while wanted := size if limit is None else min(size, limit - reader.count):
                start = reader.count
                if not (taken := reader.take(wanted)):
                    break
                rows, real = batcher.choose(0, len(taken))
                indices = [start + row for row in rows]
                fields = self._assemble([taken[row] for row in rows], indices)
                # Some streams start again once they have ended, so an end is never asked for twice.
                ended = len(taken) < wanted
                reached = ENDED if ended else reader.position(self._head)
                item = batcher.item(fields, indices, real, reached)
                if self.divided:  # the parts take turns, so that no two examples have one number
                    item = item._replace(index=item.index * self.parts + self._peers.data.rank)
                yield item
                if ended:
                    break

    def filler(self, layout: Layout) -> Item | None:
        """Returns the masked item that a rank evaluates while the others still have examples."""
        if not self.divided:
            return None
        index = np.zeros(layout.rows, np.int64)
        if collates(self) and (first := self.first(1)):
            batch, _ = self._assemble(first * layout.rows, [0])
            return Item(layout.masked(downcast(batch, self), 0), ENDED, index=index)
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

    def _check_beginning(self, ranks_differ: bool) -> None:
        """If each rank shuffles the whole stream with no seed, it looks sharded but isn't."""
        problem = f"The {self._name} stream begins differently on each rank"
        fix = "If your code divides it, set its per_rank = True. If not, give it a fixed seed."
        if ranks_differ and not self.divided:
            raise UsageError(f"{problem}, though per_rank is false. Give its shuffle a fixed seed.")
        if hasattr(self._source, "per_rank") or not ranks_differ:
            return
        with self.generators.preserved():  # else a generator of its own would begin alike again
            self.generators.seed("reopening")
            start = START._replace(generators=wire.encode(get_states(self.generators.own)))
        label = f"reopening the {self._name} stream"
        again, _ = collective_call(self._peers, label, lambda: self._read_head(start))
        if self._peers.fold("streams that change", again != self._head, max):
            raise UsageError(f"{problem}, and each time it is opened. {fix}")
        if self._peers.rank == 0:
            log.warning(f"{problem}, so it is taken to be divided among them. {fix}")

    def _read_head(self, start: Position = START) -> tuple[str | None, Batch]:
        """Returns a digest of the first examples, and the very first as a batch."""
        if not (first := self.first(COMPARED, start)):
            return None, {}
        digest = wire.digest(self._assemble(first, [0]) if collates(self) else first)
        return digest, self._assemble(first[:1], [0])[0]

    def _part(self, total: int) -> int:
        return len(range(self._peers.data.rank, total, self.parts))

    def _assemble(self, examples: list[Any], indices: list[int]) -> Fields:
        # An example may fill several rows, and `collate` may change the dict that it gets.
        examples = [copy.copy(example) for example in examples]
        if not (collates(self) and self.probed_traits.generators):
            return assemble(self, examples, indices)
        with self.generators.preserved():  # its draws mustn't change the examples that follow
            self.generators.seed("collate", *self._labels, indices[0])
            return assemble(self, examples, indices)

    def _resume(self, position: Position) -> "_Reader":
        """Returns a reader that has reached `position`, by the same examples as the run did."""
        if (reader := self._open(position)).reaches(position):
            return reader
        if position.head == self._head:
            log.info(
                f"The {self._name} stream's state doesn't bring it back, so its first "
                f"{position.examples:,} examples are read again."
            )
            if (reader := self._open(START)).reaches(position):
                return reader
        self.mismatch = (
            f"The {self._name} stream gives other examples than it gave this run, from its saved "
            "state and from its start alike. Its contents have changed, or it draws from a "
            "generator with no seed, or its state_dict lacks something. Restore the data, or give "
            "the stream a seed and a complete state."
        )
        if self._name != "train":  # whose resume the trainer refuses
            log.warning(self.mismatch)
        (reader := self._open(position)).reaches(position)
        return reader

    def _open(self, position: Position) -> "_Reader":
        """Returns a reader at the position's state, which is `behind` the position itself."""
        state = position.state
        with preserve_rng_state():
            seed_for_example("stream", *self._labels)
            saved = wire.decode(position.generators) if position.generators else self._own_start
            self.generators.restore(saved)  # first, since the stream's state may have its own say
            if methods := _state_methods(self._source):
                self._start = self._start or self._encode_state(methods[0]())
                methods[1](wire.decode(state := state or self._start))
                examples = iter(self._source)
            elif methods := _state_methods(examples := iter(self._source)):
                if state:
                    methods[1](wire.decode(state))
                state = state or self._encode_state(methods[0]())
            else:
                raise UsageError(
                    f"The {self._name} set, a {type(self._source).__name__}, needs __len__ and "
                    "__getitem__; or, as a stream, state_dict and load_state_dict, or Grain's "
                    "iterator."
                )
            first = Position(position.examples - position.behind, state)
            return _Reader(self, examples, lambda: self._encode_state(methods[0]()), first)

    @contextmanager
    def _one_pass(self) -> Iterator[None]:
        """Leaves the stream at its start, and its own generators as they were.

        Two streams may share a generator. A pass that is cut short restores nothing, since the
        next one may have begun by the time that it is closed.
        """
        before = get_states(self.generators.own)
        yield
        if self._start and (methods := _state_methods(self._source)):
            methods[1](wire.decode(self._start))
        self.generators.restore(before)

    def _encode_state(self, state: Any) -> bytes:
        try:
            return wire.encode(state)
        except TypeError as error:
            raise UsageError(f"The {self._name} stream's state can't be saved: {error}.") from None


class _Reader:
    """One pass over a stream. While it reads, the global generators have states of its own."""

    def __init__(
        self, stream: Stream, examples: Iterator[Any], state: Callable[[], bytes], first: Position
    ) -> None:
        self._examples, self._state, self._collates = examples, state, collates(stream)
        self._generators, self._may_draw = stream.generators, bool(stream.probed_traits.generators)
        self._global: States = get_states(global_generators())
        self.count, self._digest = first.examples, 0  # of all that this pass has read
        self._marks = [self._mark(first.state)]  # the last two points whose state was taken

    def position(self, head: str | None) -> Position:
        mark = self._marks[0]
        behind, digest = self.count - mark.examples, self._digest ^ mark.digest
        return Position(self.count, mark.state, behind, digest, mark.generators, head)

    def reaches(self, position: Position) -> bool:
        """Reads up to `position`, and returns whether its last examples were as it says."""
        self._skip_to(position.examples - position.behind)
        before = self._digest
        self._skip_to(position.examples)
        return (self.count, self._digest ^ before) == (position.examples, position.digest)

    def take(self, count: int) -> list[Any]:
        if not self._may_draw:
            return self._take(count)
        with preserve_rng_state():
            self._generators.restore(self._global)
            taken = self._take(count)
            self._global = get_states(global_generators())
        return taken

    def _take(self, count: int) -> list[Any]:
        taken = []
        try:
            for example in itertools.islice(self._examples, count):
                # Each is copied at once, since a stream may fill one buffer again and again.
                if self._collates:
                    taken.append(contents := copy.deepcopy(example))
                else:
                    contents, texts = example_fields(example)
                    taken.append(map_arrays(lambda _, array: array.copy(), contents) | texts)
                packed = msgpack.packb(contents, default=_contents, unicode_errors="replace")
                self._digest ^= xxhash.xxh3_64_intdigest(packed, self.count)
                self.count += 1
                if self.count % STATE_EVERY == 0:
                    self._marks = [self._marks[-1], self._mark(self._state())]
        except Exception as error:
            raise ExampleError(self.count, describe(error)) from error
        return taken

    def _skip_to(self, count: int) -> None:
        while wanted := min(count - self.count, 64):
            if len(self.take(wanted)) < wanted:
                self._examples = iter(())  # some streams would start again
                return

    def _mark(self, state: bytes | None) -> Position:
        generators = wire.encode(self._generators.states()) if self._may_draw else None
        return Position(self.count, state, 0, self._digest, generators)


def _compare_ranks(found: list[tuple[str | None, str | None]]) -> list[Any]:
    """Returns whether the ranks' heads differ, their digest, a fingerprint and an empty rank."""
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


def _contents(value: Any) -> Any:
    """Returns plain data for a part of an example's digest, or None for an opaque object."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "OT" else value.tobytes()
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value):
        return getattr(value, "__dict__", None)
    with suppress(TypeError, RuntimeError):  # such as a sparse tensor
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            return _contents(to_numpy(value))
    return None
