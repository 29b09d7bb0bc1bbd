"""Ends every rank when one fails, dies, freezes or stalls.

Each rank posts a heartbeat, and rank 0 watches them. A rank that finds a fault posts it, all
acknowledge and leave, and rank 0, which hosts the store, leaves last. A store call can block for
ever when its host is frozen, so the thread that keeps the time makes none.
"""

import faulthandler
import logging
import os
import platform
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from typing import IO, NamedTuple, NoReturn

from trainkeel.base import wire
from trainkeel.cluster.activity import Activity, at_a_prompt
from trainkeel.cluster.failure import Failure
from trainkeel.cluster.peers import Peers

log = logging.getLogger(__name__)


TICK = 0.2
BEATS_A_SECOND = 500  # of all ranks together: a fifth of what JAX's store is taken to serve
BEATS_A_TIMEOUT = 2.5  # at least, so that one late beat fails nothing
BEATS_READ_A_SECOND = 4000
_FOLDER = "watchdog/beat"


class Beat(NamedTuple):
    serial: int = -1
    phase: str = "start-up"
    step: int = 0
    ticks: int = 0
    excused: bool = True  # within the time that its phase is allowed
    writing: bool = False
    pid: int = 0
    parent: str = ""  # the same for ranks that one launcher started on one machine
    leaving: bool = False  # it knows how the job ends, and needs the store no longer


def intervals(size: int, timeout: float) -> tuple[float, float]:
    """Returns the seconds between a rank's beats, and between rank 0's readings of them."""
    beating = max(TICK, min(size / BEATS_A_SECOND, timeout / BEATS_A_TIMEOUT))
    return beating, max(TICK, min(size / BEATS_READ_A_SECOND, beating / 4))


class Heartbeats:
    def __init__(self, peers: Peers, timeout: float) -> None:
        self._peers, self._sending, self._last = peers, threading.Lock(), Beat()
        self._beating, self._reading = intervals(peers.size, timeout)
        # Under torchrun the store outlives rank 0, so it is watched too, from two machines.
        watched = peers.size if peers.rank == 0 else int(peers.rank in (1, peers.size - 1))
        self.answered = self._beat_at = self._read_at = time.monotonic()  # the store's last reply
        self._seen: list[bytes | None] = [None] * watched
        self._changed = [self.answered] * watched
        if peers.rank == 0 and peers.size / self._beating > 2 * BEATS_A_SECOND:
            enough = BEATS_A_TIMEOUT * peers.size / (2 * BEATS_A_SECOND)
            log.warning(
                f"The heartbeats of {peers.size} ranks may overload the store. "
                f"Raise cluster.heartbeat_timeout to {enough + 1:.0f} or more."
            )

    def send(self, beat: Beat) -> bool:
        """Posts it if one is due, or if it has news that can't wait. Returns whether it did."""
        with self._sending:
            peers, last, now = self._peers, self._last, time.monotonic()
            news = (beat.excused, beat.leaving) != (last.excused, last.leaving)
            if last.leaving or (now < self._beat_at and not news):
                return False
            self._last = beat._replace(serial=last.serial + 1, pid=os.getpid(), parent=parent())
            peers.store.set(f"{_FOLDER}/{peers.rank}", wire.encode(list(self._last)), confirm=True)
            self.answered = time.monotonic()
            # Ranks start together, so first intervals of different lengths spread their beats out.
            share = (peers.rank + 1) / peers.size if last.serial < 0 else 1.0
            self._beat_at = now + share * self._beating
            return True

    def listen(self) -> None:
        """Notes which of the ranks that this one watches have beaten, if a reading is due."""
        if not self._seen or time.monotonic() < self._read_at:
            return
        store, count = self._peers.store, len(self._seen)
        found = store.get_all(_FOLDER, count) if count > 1 else [store.get(f"{_FOLDER}/0")]
        self.answered = now = time.monotonic()
        for rank, data in enumerate(found):
            if data != self._seen[rank]:
                self._seen[rank], self._changed[rank] = data, now
        self._read_at = now + self._reading

    def quietest(self) -> tuple[int, float, Beat]:
        """Returns the rank that was heard from longest ago, when that was, and what it said."""
        if not self._seen:
            return 0, self.answered, Beat()
        rank = self._changed.index(when := min(self._changed))
        return rank, when, _decoded(self._seen[rank])

    def read(self, rank: int) -> Beat:
        return _decoded(self._peers.store.get(f"{_FOLDER}/{rank}"))

    def read_all(self) -> list[Beat]:
        return list(map(_decoded, self._peers.store.get_all(_FOLDER, self._peers.size)))

    def await_leaving(self, seconds: float, but: int | None = None) -> tuple[int, Beat] | None:
        """Waits for the other ranks. Returns the lowest that hasn't answered in time, if any."""
        deadline = time.monotonic() + seconds
        while True:
            beats = enumerate(self.read_all())
            staying = next((b for b in beats if b[0] not in (0, but) and not b[1].leaving), None)
            if not staying or time.monotonic() > deadline:
                return staying
            time.sleep(max(0.02, self._peers.size / BEATS_READ_A_SECOND / 4))


def parent() -> str:
    return f"{platform.node()} {os.getppid()}"


def _decoded(data: bytes | None) -> Beat:
    return Beat(*wire.decode(data)) if data else Beat()


ACK_SECONDS = 1.5
SECONDS_TO_LEAVE = 10.0
SECONDS_A_RANK = 0.001  # added to a wait for all ranks, since the store serves each in turn
LONGEST_WAIT = 600.0  # of one call to the store
_END, _ACK = "watchdog/end", "watchdog/ack"  # how the job ends, and that rank 0 knows it
# A dead rank shows on the others as one of these.
_LOST_CONTACT = re.compile(
    r"(?i)connection (closed|reset|refused|was likely closed)|broken pipe|socket closed|gloo|nccl"
)
# A main thread whose innermost frame is in one of these may only be waiting for another rank.
# Anywhere else, as in the user's code, it is stuck on its own.
_WAITING_IN = (
    *("jax", "torch", "orbax"),
    *("trainkeel.backends", "trainkeel.base.arrays", "trainkeel.cluster", "trainkeel.run"),
)


class Watchdog:
    def __init__(
        self,
        activity: Activity,
        heartbeat_timeout: float,
        stall_timeout: float,
        end: Callable[[Failure, bool], NoReturn],
    ) -> None:
        """`end(failure, report)` ends the process or calls `stop`. `report` is true on one rank."""
        self._activity, self._end = activity, end
        self._heartbeat_timeout, self._stall_timeout = heartbeat_timeout, stall_timeout
        self._peers = Peers()
        self._beats, self._sibling_beat = Heartbeats(self._peers, heartbeat_timeout), Beat()
        self._resumed = self._awake_since = time.monotonic()
        self._listener = threading.Thread(target=self._await_end, name="ending", daemon=True)
        self._ending = threading.Lock()
        self._stopped = threading.Event()
        self.stack_file: IO[str] | None = None
        threading.Thread(target=self._keep_time, name="watchdog", daemon=True).start()

    def watch(self, peers: Peers, sibling: int) -> None:
        """`sibling` is the rank that is likely to be the next on this machine."""
        self._sibling = sibling % peers.size
        self._beats = Heartbeats(peers, self._heartbeat_timeout)
        self._peers = peers
        if peers.size > 1:
            threading.Thread(target=self._keep_contact, name="heartbeat", daemon=True).start()
            self._listener.start()

    def fail(self, failure: Failure) -> NoReturn:
        self._ending.acquire()  # never released: a second caller waits for the process to end
        verdict = [self._blame_silent(failure, 0) if self._peers.rank else failure]
        reporter = [self._peers.rank <= 1]  # rank 1 stands in when rank 0 doesn't answer
        if self._peers.size > 1:
            args = (failure, verdict, reporter)
            thread = threading.Thread(target=self._agree_on_failure, args=args, daemon=True)
            thread.start()
            thread.join(ACK_SECONDS + self._slack + 0.5)
        self._end(verdict[0], reporter[0])

    def leave(self) -> None:
        """Ends the watch on all ranks. Rank 0 returns last."""
        peers = self._peers
        peers.barrier("leave")
        self.stop()
        if peers.size == 1:
            return
        faulthandler.cancel_dump_traceback_later()
        if peers.rank == 0:
            peers.store.set(_END, wire.encode(None))
            self._beats.await_leaving(SECONDS_TO_LEAVE + self._slack)
        self._listener.join(SECONDS_TO_LEAVE + self._slack)

    def stop(self) -> None:
        self._stopped.set()

    @property
    def _slack(self) -> float:
        return self._peers.size * SECONDS_A_RANK

    def _keep_time(self) -> None:
        last = time.monotonic()
        while not self._stopped.wait(TICK):
            now = time.monotonic()
            if now - last > 10 * TICK or in_debugger() or at_a_prompt():  # maybe all were paused
                self._resumed = self._awake_since = now
            last = now
            if failure := self._frozen(now) or self._stalled_alone():
                self.fail(failure)

    def _keep_contact(self) -> None:
        with self._blaming_the_store():
            while not self._stopped.is_set():
                if self._beat() and not self._sibling_beat.pid:
                    self._sibling_beat = self._beats.read(self._sibling)
                self._beats.listen()
                if failure := self._dead_sibling() or self._stalled_together():
                    self.fail(failure)
                if self.stack_file:  # fires only if this thread is starved, and needs no GIL
                    faulthandler.dump_traceback_later(self._heartbeat_timeout, file=self.stack_file)
                self._stopped.wait(TICK)

    def _await_end(self) -> None:
        """A call that waits in the store learns of a failure at once, and adds no load."""
        with self._blaming_the_store():
            while (posted := self._peers.store.get(_END, LONGEST_WAIT)) is None:
                pass
            if fields := wire.decode(posted):
                self.fail(Failure(*fields))
            self._stopped.wait()  # the main thread is on its way out of the last barrier
            self._beat(leaving=True)

    @contextmanager
    def _blaming_the_store(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._stopped.wait(TICK):
                message = f"its process has gone, or can't be reached ({error})"
                self.fail(Failure(0, self._activity.phase, message, self._activity.step))

    def _beat(self, leaving: bool = False) -> bool:
        activity, excused = self._activity, self._overdue() <= 0
        where = activity.phase, activity.step, activity.ticks
        return self._beats.send(Beat(0, *where, excused, activity.is_writing(), leaving=leaving))

    def _frozen(self, now: float) -> Failure | None:
        peers, activity, limit = self._peers, self._activity, self._heartbeat_timeout
        rank, heard, last = self._beats.quietest()
        if peers.size == 1 or now - max(heard, self._resumed) <= limit:
            return None
        message = (
            f"no heartbeat for {limit:g} s (cluster.heartbeat_timeout): "
            "the process is frozen or dead, or the network to it is down"
        )
        if (rank == 0 and last.serial < 0) or now - self._beats.answered > limit / 2:
            return Failure(0, activity.phase, message, activity.step, frozen=True)
        return Failure(rank, last.phase, message, last.step, frozen=True)

    def _dead_sibling(self) -> Failure | None:
        """torchrun kills the survivors of a dead rank before its heartbeats would be missed."""
        gone = self._sibling_beat.parent == parent() and not _is_alive(self._sibling_beat.pid)
        if not gone or self._stopped.wait(ACK_SECONDS):  # it may only be the first to finish
            return None
        last = self._beats.read(self._sibling)
        message = "its process has gone. If nobody killed it, memory may have run out"
        return Failure(self._sibling, last.phase, message, last.step, frozen=True)

    def _overdue(self) -> float:
        since = max(self._activity.since, self._awake_since)
        return time.monotonic() - since - self._stall_timeout - self._activity.grace

    def _stalled_alone(self) -> Failure | None:
        if self._overdue() > 0 and (self._peers.size == 1 or not _main_thread_may_be_waiting()):
            return self._stall(self._peers.rank, self._activity.phase, self._activity.step)
        return None

    def _stalled_together(self) -> Failure | None:
        """Blames the rank that is furthest behind, once a rank stuck alone has had its say."""
        # Rank 0 judges, unless it is itself waiting for data. The others take turns after it,
        # since each reads every heartbeat.
        if self._overdue() < 1.0 + self._slack + self._peers.rank * max(1.0, self._slack):
            return None
        beats = self._beats.read_all()
        order = [(beat.ticks, not beat.excused, not beat.writing) for beat in beats]
        rank = order.index(min(order))
        if beats[rank].excused:  # it is compiling or reading, and we are waiting for it
            self._awake_since = time.monotonic()
            return None
        return self._stall(rank, beats[rank].phase, beats[rank].step)

    def _stall(self, rank: int, phase: str, step: int) -> Failure:
        message = (
            f"no progress for {self._stall_timeout:g} s (cluster.stall_timeout). "
            f"Its stack is in logs/rank{rank}.log"
        )
        return Failure(rank, phase, message, step)

    def _agree_on_failure(
        self, failure: Failure, verdict: list[Failure], reporter: list[bool]
    ) -> None:
        """Improves the verdict as far as it gets before the caller's deadline."""
        peers, seconds = self._peers, ACK_SECONDS + self._slack
        with suppress(Exception):  # the store has gone with rank 0, which the verdict assumes
            if (posted := peers.store.get(_END)) and (fields := wire.decode(posted)):
                failure = Failure(*fields)
            else:
                peers.store.set(_END, wire.encode(astuple(failure)))
            if peers.rank == 0:
                verdict[0] = failure
                peers.store.set(_ACK, b"1")
                unable = failure.rank if failure.frozen else None
                if silent := self._beats.await_leaving(seconds, but=unable):
                    rank, last = silent
                    located = replace(failure, phase=last.phase, step=last.step)
                    verdict[0] = self._blame_silent(failure, rank, located)
                time.sleep(TICK)  # JAX aborts a rank that outlives rank 0
            else:
                if peers.store.get(_ACK, seconds):
                    verdict[0], reporter[0] = failure, False
                self._beat(leaving=True)

    @staticmethod
    def _blame_silent(failure: Failure, rank: int, located: Failure | None = None) -> Failure:
        if failure.rank == rank or not _LOST_CONTACT.search(failure.message):
            return failure
        message = f"its process has gone. Rank {failure.rank} saw: {failure.message}"
        return replace(located or failure, rank=rank, message=message)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def main_thread_modules() -> list[str]:
    """Returns the modules on the main thread's stack, innermost first."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return (
        [f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(frame)] if frame else []
    )


def in_debugger() -> bool:
    return "pydevd" in sys.modules or ("bdb" in sys.modules and "bdb" in main_thread_modules())


def _main_thread_may_be_waiting() -> bool:
    ours = (m for m in main_thread_modules() if m.split(".")[0] not in sys.stdlib_module_names)
    return f"{next(ours, '')}.".startswith(tuple(f"{name}." for name in _WAITING_IN))
