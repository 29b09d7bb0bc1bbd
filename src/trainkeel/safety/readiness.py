"""No rank gets a batch until every rank has its own, so none waits in a device collective."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, Generic, NamedTuple, TypeVar

from trainkeel.base.arrays import is_array
from trainkeel.base.errors import Stopped, UsageError, describe
from trainkeel.base.tree import dotted, leaves
from trainkeel.base.undo import after_job
from trainkeel.cluster.activity import at_a_prompt
from trainkeel.cluster.peers import CollectiveError, Peers, name_ranks
from trainkeel.data.batches import Item, OnDemand

log = logging.getLogger(__name__)
T = TypeVar("T")

MOST_BATCHES_AHEAD = 32
MOST_BYTES_AHEAD = 32 * 2**20
ROUND_SECONDS = 0.5  # how often a rank that is still reading reports its status


class Status(NamedTuple):
    """What a rank reports to the others in one round of agreement."""

    ready: int = 0  # how many prefetched batches have this signature
    signature: dict[str, tuple] | None = None
    failed: bool = False
    ended: bool = False
    waited: int = 0  # seconds
    stop: bool = False


class Prefetch(Generic[T]):
    """Runs an iterator in a thread. Items are handed over in bulk, to wake it seldom."""

    def __init__(self, items: Iterable[T], capacity: Callable[[T], int]) -> None:
        """`capacity(item)` says how many items like this one may wait.

        Items that are `OnDemand` are read one at a time, and only while `take` waits for one.
        """
        self.on_demand, self._wanted = isinstance(items, OnDemand), False
        self.busy_seconds = 0.0
        self._waiting: list[T] = []
        self._end: BaseException | None = None
        self._changed = threading.Condition()
        args = (items, capacity)
        threading.Thread(target=self._fill, args=args, name="prefetch", daemon=True).start()
        after_job(self.close)

    def take(self, timeout: float | None = None) -> list[T]:
        """Returns the items that are ready. After the last, raises StopIteration or the error."""
        with self._changed:
            if self.on_demand and timeout != 0 and not self._waiting:
                self._wanted = True
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self._end, timeout)
            if self._end and not self._waiting:
                raise self._end
            taken, self._waiting = self._waiting, []
            self._changed.notify_all()
            return taken

    def close(self) -> None:
        with self._changed:
            self._waiting, self._end = [], StopIteration()
            self._changed.notify_all()

    def _wait_for_room(self, room: int) -> None:
        """The caller holds the lock. Closing ends the wait too."""
        while not (self._end or (self._wanted if self.on_demand else len(self._waiting) < room)):
            self._changed.wait()

    def _fill(self, items: Iterable[T], capacity: Callable[[T], int]) -> None:
        try:
            iterator = iter(items)
            with self._changed:
                self._wait_for_room(1)
            while not self._end:
                began = time.monotonic()
                item = next(iterator)
                self.busy_seconds += time.monotonic() - began
                room = 1 if self.on_demand else capacity(item)
                with self._changed:
                    if not self._end:
                        self._waiting.append(item)
                    self._wanted = False
                    self._changed.notify_all()
                    self._wait_for_room(room)
        except BaseException as end:  # StopIteration too
            with self._changed:
                self._end = self._end or end
                self._changed.notify_all()


class NoReadiness:
    """Prefetches, and lets each rank go on as soon as it has its own batch."""

    timeout = 0.0

    def __init__(self, peers: Peers, stop: threading.Event | None = None) -> None:
        self.peers = peers
        self._stop = stop or threading.Event()
        self._readers: dict[str, Prefetch] = {}

    def watch(
        self, batches: Iterable[T], first: int = 1, unit: str = "step", filler: T | None = None
    ) -> Generator[T, None, None]:
        """Yields the same batches in the same order, and prefetches them in a thread.

        `first` and `unit` number them in messages. Close the generator if you leave it early.
        With DataReadiness, all ranks stop when the first runs out of batches. Given a `filler`,
        a rank that has run out yields it instead, until the last rank runs out.
        """
        if filler is not None:
            self.require_agreement()
        reader = self._readers[unit] = Prefetch(batches, _capacity)
        try:
            yield from self._release(reader, first, unit, filler)
        finally:
            reader.close()

    def reading_seconds(self, unit: str = "step") -> float:
        return self._readers[unit].busy_seconds if unit in self._readers else 0.0

    def require_agreement(self) -> None:
        raise UsageError(
            "Each rank has its own stream, so the ranks must agree on the end. "
            "Use data_readiness=strict."
        )

    def _release(self, reader: Prefetch[T], first: int, unit: str, filler: T | None) -> Iterator[T]:
        return _drain(reader)


class DataReadiness(NoReadiness):
    def __init__(
        self,
        peers: Peers,
        timeout: float = 7200.0,
        warn_after: float = 30.0,
        stop: threading.Event | None = None,
    ) -> None:
        """If `stop` is set on any rank while data is awaited, all raise `Stopped`."""
        super().__init__(peers, stop)
        self.timeout, self.warn_after = timeout, warn_after

    def fetch(self, batches: Iterator[T], step: int, unit: str = "step") -> T:
        """`next(batches)`, in the calling thread, for an iterator that shares the loop's RNG.

        Raises StopIteration on every rank when any rank's iterator ends.
        """
        held, end = [], None
        try:
            held = [next(batches)]
        except Exception as error:
            end = error
        self._agree(self.peers, f"{unit} {step}", held, end, waited=0)
        return held[0]

    def require_agreement(self) -> None:
        pass

    def _release(self, reader: Prefetch[T], first: int, unit: str, filler: T | None) -> Iterator[T]:
        blocks = self._blocks(reader, self.peers.fork(), first, unit, filler)
        if reader.on_demand or self.peers.size == 1:  # nothing gains from agreeing ahead
            yield from (batch for block in blocks for batch in block)
            return
        with closing(Prefetch(blocks, lambda _: 1)) as agreed:
            yield from (batch for block in _drain(agreed) for batch in block)

    def _blocks(
        self, reader: Prefetch[T], peers: Peers, at: int, unit: str, filler: T | None
    ) -> Iterator[list[T]]:
        """Yields blocks of batches that every rank has."""
        held: list[T] = []
        end: Exception | None = None
        since, warn_at = time.monotonic(), self.warn_after
        while True:
            if end is None and not (held and len(held) >= _capacity(held[0])):
                try:
                    held += reader.take(0 if held else ROUND_SECONDS)
                except Exception as error:
                    end = error
            if not held and at_a_prompt():  # at a breakpoint in the source
                since = time.monotonic()
            waited = time.monotonic() - since
            try:
                count, slow = self._agree(
                    peers, f"{unit} {at}", held, end, waited, filler is not None
                )
            except StopIteration:
                return
            if count:
                yield held[:count] or [filler] * count  # type: ignore[list-item]
                held, at = held[count:], at + count
                since, warn_at = time.monotonic(), self.warn_after
            elif waited > warn_at:
                warn_at *= 2
                if peers.rank == 0:
                    log.warning(f"Waited {waited:.0f} s for {slow} to read {unit} {at}.")

    def _agree(
        self,
        peers: Peers,
        what: str,
        held: list,
        end: Exception | None,
        waited: float,
        fill: bool = False,
    ) -> tuple[int, str]:
        """Returns how many batches every rank holds, and if that is 0, which ranks are slow."""
        if held and peers.size == 1:
            mine = Status(len(held))
        elif held:
            signature = _signature(held[0])
            ready = next((i for i, b in enumerate(held) if _signature(b) != signature), len(held))
            mine = Status(ready, signature)
        elif isinstance(end, StopIteration):
            mine = Status(ended=True)
        else:
            mine = Status(failed=end is not None, waited=int(waited))
        mine = mine._replace(stop=self._stop.is_set())
        fields: list[Any] = list(mine)
        groups = peers.tally(f"data for {what}", fields, max(self.timeout, peers.timeout))
        statuses = [(Status(*group.value), group) for group in groups]

        def ranks(wanted: Any) -> list[int]:
            return sorted(r for status, group in statuses if wanted(status) for r in group.ranks)

        if failed := ranks(lambda s: s.failed):
            own = describe(end) if end and mine.failed else None
            problem = peers.fold(f"the error in {what}", own, lambda a, b: a or b)
            message = f"rank {failed[0]} couldn't read {what}: {problem}"
            raise CollectiveError(message, failed, "read") from (None if held else end)
        if (all if fill else any)(s.ended for s, _ in statuses):
            raise StopIteration
        statuses = [(status, group) for status, group in statuses if not status.ended]
        if slow := ranks(lambda s: not s.ready):
            who = name_ranks(slow, sum(group.size for s, group in statuses if not s.ready))
            if any(s.stop for s, _ in statuses):
                raise Stopped
            if max(s.waited for s, _ in statuses) >= self.timeout:
                limit = f"{self.timeout:g} s (data_readiness.timeout)"
                raise CollectiveError(f"{who} didn't read {what} within {limit}", slow, "read")
            return 0, who
        usual = statuses[0][0].signature
        if odd := ranks(lambda s: s.signature != usual):
            other = next(s.signature for s, _ in statuses if s.signature != usual)
            message = (
                f"batches for {what} differ across ranks: rank {odd[0]} has "
                f"{_difference(other, usual)}, and rank {peers.members[0]} has "
                f"{_difference(usual, other)}"
            )
            raise CollectiveError(message, odd, "read")
        return min(s.ready for s, _ in statuses), ""


def _drain(prefetch: Prefetch[T]) -> Iterator[T]:
    while True:
        try:
            items = prefetch.take()
        except StopIteration:
            return
        yield from items


def _signature(batch: Any) -> dict[str, tuple]:
    """Returns the dtype and shape of each array, and the type of any other leaf."""
    if isinstance(batch, Item) and batch.own_shapes:
        return {}
    return {
        dotted(path) or "batch": (
            (_dtype_name(leaf.dtype), *leaf.shape) if is_array(leaf) else (type(leaf).__name__,)
        )
        for path, leaf in leaves(batch.batch if isinstance(batch, Item) else batch)
    }


_dtype_name = functools.cache(str)  # NumPy takes microseconds to format a dtype


def _capacity(batch: Any) -> int:
    """Returns how many batches of this size may be prefetched."""
    arrays = batch.batch if isinstance(batch, Item) else batch
    size = sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves(arrays))
    return max(1, min(MOST_BATCHES_AHEAD, MOST_BYTES_AHEAD // max(size, 1)))


def _difference(signature: Any, other: Any) -> str:
    own = [f"{k} {v[0]}{list(v[1:])}" for k, v in signature.items() if other.get(k) != v]
    return ", ".join(own + [f"no {key}" for key in other if key not in signature])
