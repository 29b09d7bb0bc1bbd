"""Labelled exchange of plain data among ranks, through a key-value store.

Every exchange runs up a tree and back down, so a rank makes at most 15 store calls however many
ranks there are, and each key is deleted by the rank that reads it.
"""

import copy
import functools
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from trainkeel.base import wire
from trainkeel.base.errors import RunError, describe

log = logging.getLogger(__name__)
T = TypeVar("T")

FAN_OUT = 4
MOST_RANKS_NAMED = 8  # so that no message grows with the job
LATE_AFTER = 0.5  # seconds until a waiting rank says that it has arrived
WARN_EVERY = 30.0
MANY_BYTES = 2**30  # for the store to hand out in one exchange
MOST_RANKS_THAT_POLL = 16
WAITS_A_SECOND = 100  # that the ranks of a larger job renew, all together

# Shared by all Peers of a process, so that a second connect() doesn't reuse keys.
_rounds: dict[tuple[str, int], Iterator[int]] = defaultdict(itertools.count)


class Store(Protocol):
    """Any thread may call these."""

    def set(self, key: str, value: bytes, confirm: bool = False) -> None:
        """With `confirm`, it returns only once the store has replied."""

    def get(self, key: str, timeout: float = 0.0) -> bytes | None: ...

    def get_all(self, folder: str, count: int) -> list[bytes | None]:
        """Returns the short values of folder/0, folder/1 and so on, in one call."""

    def delete(self, key: str) -> None: ...


class CollectiveError(RunError):
    """A failure shared by all ranks. `ranks` are the lowest of those at fault, if known."""

    def __init__(self, message: str, ranks: Iterable[int] = (), phase: str | None = None) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        self.phase = phase


class Group(NamedTuple):
    """The ranks that gave one value."""

    value: Any
    size: int
    ranks: list[int]  # the lowest few


class DataRank(NamedTuple):
    """Which part of each batch a process reads. It also seeds the process's steps.

    Processes that divide a model between them, by tensors or by layers, share a data rank. One of
    them is `counted`, and the counted processes' data ranks rise with their process ranks.
    """

    rank: int = 0
    size: int = 1
    counted: bool = True  # its stats and its position in the data stand for those of the others


class Peers:
    """The ranks of a job, or some of them. All must make the same calls in the same order."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        store: Store | None = None,
        timeout: float = 1800.0,
        prefix: str = "trainkeel",
    ) -> None:
        """Use a backend's `connect()`. With no arguments, this is one process on its own."""
        if not 0 <= rank < size:
            raise CollectiveError(f"rank {rank} is outside a world of {size}")
        if size > 1 and store is None:
            raise CollectiveError(f"{size} ranks need a process group: use a backend's connect()")
        self.rank = rank
        self.size = size
        self.members: Sequence[int] = range(size)  # their ranks in the whole job
        self.data = DataRank(rank, size)  # a runtime that divides the model replaces it
        self.timeout = timeout
        self.store: Any = store
        self._join(prefix, _rounds[prefix, rank])

    def subgroup(self, ranks: Iterable[int]) -> Self:
        """Returns Peers for some ranks, renumbered in order. Only they take part in its calls."""
        ranks = sorted(ranks)
        if len(set(ranks)) < len(ranks) or not all(0 <= rank < self.size for rank in ranks):
            raise CollectiveError(f"{ranks} are not distinct ranks of a world of {self.size}")
        if self.rank not in ranks:
            raise CollectiveError(f"rank {self.rank} is not in the subgroup {ranks}")
        group = copy.copy(self)
        group.rank, group.size = ranks.index(self.rank), len(ranks)
        group.data = DataRank(group.rank, group.size)
        group.members = [self.members[rank] for rank in ranks]
        name = f"{self._name}/{wire.digest(group.members)[:16]}"
        group._join(name, _rounds[name, self.members[self.rank]])
        return group

    def fork(self) -> Self:
        """Returns the same ranks on a channel of their own, for use by another thread."""
        channel = copy.copy(self)
        channel._join(f"{self._name}/{next(self._rounds)}", itertools.count())
        return channel

    def exchange(self, label: str, value: T, timeout: float | None = None) -> list[T]:
        """All-gathers the values, in rank order. Its cost is quadratic in the number of ranks."""
        return self.fold(label, [value], list.__add__, timeout)

    def collect(self, label: str, value: T) -> list[T]:
        """Gathers the values on rank 0, in rank order. The others get only their own."""
        return self.fold(label, [value], list.__add__, share=False)

    def collect_by_data_rank(self, label: str, value: T) -> list[T]:
        """As `collect`, with one value for each data rank."""
        return self.fold(label, [value] if self.data.counted else [], list.__add__, share=False)

    def ask(self, label: str, question: Any, answer: Callable[[Any], T]) -> T:
        """Returns `answer(question)`, as rank 0 computes it. Both must be plain data."""
        questions = self.collect(label, question)
        return self.scatter(label, [] if self.rank else [answer(asked) for asked in questions])

    def scatter(self, label: str, shares: Sequence[T]) -> T:
        """Returns rank 0's `shares[rank]`, which must be plain data."""
        if self.size == 1:
            return shares[0]
        self.barrier(label)
        call = _Call(self, f"{self._name}/{next(self._rounds)}", label, self.timeout)
        if self.rank > 0:
            shares = wire.decode(call.receive(f"down/{self.rank}"))
        for child, end in _children(self.rank, self._end):
            branch = list(shares[child - self.rank : end - self.rank])
            self.store.set(f"{call.at}/down/{child}", wire.encode(branch))
        call.clean_up()
        return shares[0]

    def barrier(self, label: str, timeout: float | None = None) -> None:
        self.fold(label, None, lambda a, b: None, timeout)

    def tally(
        self, label: str, value: Any, timeout: float | None = None, most: int | None = None
    ) -> list[Group]:
        """Returns the distinct values, or the first `most`, in order of their lowest rank."""

        def join(left: dict[bytes, Any], right: dict[bytes, Any]) -> dict[bytes, Any]:
            for data, (size, ranks) in right.items():
                before, lower = left.get(data, (0, []))
                left[data] = before + size, (lower + ranks)[:MOST_RANKS_NAMED]
            return dict(itertools.islice(left.items(), most))

        mine = {wire.encode(value): (1, [self.members[self.rank]])}
        groups = self.fold(label, mine, join, timeout)
        return [Group(wire.decode(data), *who) for data, who in groups.items()]

    def fold(
        self,
        label: str,
        value: T,
        combine: Callable[[T, T], T],
        timeout: float | None = None,
        share: bool = True,
    ) -> T:
        """All-reduces the values in rank order. An error in `combine` is raised on all.

        Without `share`, only rank 0 gets the result, and the others get their own value back.
        """
        if self.size == 1:
            return value
        at = f"{self._name}/{next(self._rounds)}"
        call = _Call(self, at, label, self.timeout if timeout is None else timeout)
        children = _children(self.rank, self._end)
        record: dict[str, Any] = {
            "label": label,
            "size": self.size,
            "rank": self.rank,
            "value": value,
        }
        for child, _ in children:
            record = self._absorb(record, call.receive(f"up/{child}"), child, combine)
        total = record.get("value", value)
        data = self._seal(record if share or self.rank > 0 else record | {"value": None})
        if self.rank > 0:
            self.store.set(f"{at}/up/{self.rank}", data)
            data = call.receive(f"down/{self.rank}")
        for child, _ in children:
            self.store.set(f"{at}/down/{child}", data)
        call.clean_up()
        if self.rank == 0 and len(data) * self.size > MANY_BYTES:
            _warn_of_size(label, self.size)
        record = self._open(data, sender=0)
        if "error" in record:
            raise CollectiveError(record["error"], record["blame"])
        if share:
            return record["value"]
        return total if self.rank == 0 else value

    def _join(self, name: str, rounds: Iterator[int]) -> None:
        self._name, self._rounds = name, rounds
        node, self._end = 0, self.size
        while node != self.rank:
            node, self._end = next(c for c in _children(node, self._end) if self.rank < c[1])

    def _absorb(self, record: dict, data: bytes, child: int, combine: Callable) -> dict:
        theirs = self._open(data, child)
        if "error" in record or "error" in theirs:
            return record if "error" in record else theirs | {"rank": self.rank}
        if theirs["label"] != record["label"]:
            return self._error(
                f"ranks reached different calls: rank {self.members[self.rank]} is at "
                f"{record['label']!r}, and rank {self.members[child]} at {theirs['label']!r}",
                child,
            )
        try:
            return record | {"value": combine(record["value"], theirs["value"])}
        except Exception as error:
            problem = f"rank {self.members[child]} doesn't match: {describe(error)}"
            return self._error(f"{record['label']}: {problem}", child)

    def _seal(self, record: dict) -> bytes:
        try:
            return wire.encode(record)
        except TypeError as error:
            problem = f"rank {self.members[self.rank]} can't send its value: {error}"
            return wire.encode(self._error(f"{record['label']}: {problem}", self.rank))

    def _open(self, data: bytes, sender: int) -> dict:
        try:
            record = wire.decode(data)
            rank, size = record["rank"], record["size"]
            if not ({"label", "value"} <= set(record) or {"error", "blame"} <= set(record)):
                raise ValueError("it is incomplete")
            if (rank, size) != (sender, self.size):
                raise ValueError(f"it is from rank {rank} of {size}, in a world of {self.size}")
        except (ValueError, TypeError, KeyError) as error:
            return self._error(f"bad record for rank {self.members[sender]}: {error}", sender)
        return record

    def _error(self, message: str, rank: int) -> dict:
        blame = [self.members[rank]]
        return {"size": self.size, "rank": self.rank, "error": message, "blame": blame}


class _Call:
    """One rank's waiting in one exchange, and finding out whom it waits for."""

    def __init__(self, peers: Peers, at: str, label: str, timeout: float) -> None:
        self.peers, self.at, self.label, self.timeout = peers, at, label, timeout
        self.began = time.monotonic()
        self.used: list[str] = []

    def receive(self, key: str) -> bytes:
        """A few ranks poll, as TCPStore logs each wait that times out. Many would flood it."""
        store, size = self.peers.store, self.peers.size
        wait = min(max(LATE_AFTER, size / WAITS_A_SECOND), self.timeout / 2)
        self.used.append(key)
        data = store.get(f"{self.at}/{key}", wait)
        if data is None:
            self.used.append(f"here/{self.peers.rank}")
            store.set(f"{self.at}/here/{self.peers.rank}", b"1")
        warn_at = max(WARN_EVERY, 2 * wait) if self.peers.rank < MOST_RANKS_NAMED else math.inf
        while data is None:
            waited = time.monotonic() - self.began
            if waited > self.timeout:
                absent = self._absent()
                who = name_ranks(absent) if absent else "the other ranks gave up, or"
                message = f"{who} didn't reach {self.label!r} within {self.timeout:g} s"
                raise CollectiveError(message, absent)
            if waited > warn_at:
                warn_at *= 2
                if absent := self._absent():
                    log.warning(f"waited {waited:.0f} s for {name_ranks(absent)} at {self.label!r}")
            if size <= MOST_RANKS_THAT_POLL:
                time.sleep(min(waited / 50, 0.25))
                data = store.get(f"{self.at}/{key}")
            else:
                data = store.get(f"{self.at}/{key}", min(wait, self.timeout - waited + 0.01))
        return data

    def clean_up(self) -> None:
        for key in set(self.used):
            self.peers.store.delete(f"{self.at}/{key}")

    def _absent(self) -> list[int]:
        return list(itertools.islice(self._absent_from(0, self.peers.size), MOST_RANKS_NAMED))

    def _absent_from(self, node: int, end: int) -> Iterator[int]:
        """Descends only into branches that haven't reported."""
        store = self.peers.store
        if store.get(f"{self.at}/up/{node}") is not None:
            return
        if store.get(f"{self.at}/here/{node}") is None:
            yield self.peers.members[node]
            return
        for branch in _children(node, end):
            yield from self._absent_from(*branch)


@functools.cache  # once for each call is enough
def _warn_of_size(label: str, ranks: int) -> None:
    log.warning(
        f"{label!r} sends over {MANY_BYTES // 2**30} GB through the store, since each of {ranks} "
        "ranks gets the whole result. If only rank 0 needs it, use peers.collect or share=False."
    )


def name_ranks(ranks: Sequence[int], among: int = 0) -> str:
    """`among` is how many there are in all, where `ranks` are only the lowest."""
    named = ranks[:MOST_RANKS_NAMED]
    more = max(among, len(ranks)) - len(named)
    rest = f" and {more} more" if more else ""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, named))}{rest}"


def _children(node: int, end: int) -> list[tuple[int, int]]:
    """A branch is a contiguous range of ranks, so combining branches in turn keeps rank order."""
    width = max(1, -(-(end - node - 1) // FAN_OUT))
    return [(first, min(first + width, end)) for first in range(node + 1, end, width)]
