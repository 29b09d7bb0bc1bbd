"""Signals as a flag that the loop reads, and ranks' agreement on when to act on it."""

import functools
import logging
import os
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from trainkeel.base.errors import INTERRUPTED
from trainkeel.cluster.peers import Peers

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
POLL_SECONDS = 0.5
MOST_SHARE_OF_TIME = 0.05
MOST_STEPS_BETWEEN_POLLS = 50


def catch_signals() -> threading.Event:
    """Returns an event that a stop signal sets. A second Ctrl-C ends the process at once."""
    stop = threading.Event()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def listen() -> None:
        interrupted = False
        while number := os.read(reader, 1)[0]:
            if number == signal.SIGINT and interrupted:
                with suppress(OSError):
                    os.write(2, b"\nStopped at once, without saving.\n")
                os._exit(INTERRUPTED)
            if number in STOP_SIGNALS:
                interrupted |= number == signal.SIGINT
                stop.set()
                hint = " Press Ctrl-C again to stop at once." if interrupted else ""
                log.info(f"Got {signal.Signals(number).name}: saving, then stopping.{hint}")

    # A Python handler waits while the main thread is in a collective; the wakeup pipe doesn't.
    signal.set_wakeup_fd(writer)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # held back by the launcher until now
    threading.Thread(target=listen, name="signals", daemon=True).start()
    _spare_forked_children()
    return stop


@functools.cache  # once is enough
def _spare_forked_children() -> None:
    """A child that kept our handlers would ignore Pool.terminate(), and stop this rank instead."""
    saved = threading.local()

    def block() -> None:  # until the child has its own handlers
        saved.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, saved.mask)

    def reset() -> None:
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:  # the others reach a whole process group, and mean "save"
            signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


class Decision(NamedTuple):
    stop: bool = False
    save: bool = False


class Agreement:
    """Turns what any one rank wants into a decision that all take at the same call.

    Ranks poll each other about twice a second, or less often in a job so large that this would slow
    it. Each poll also settles how many calls will pass before the next.
    """

    def __init__(self, peers: Peers, stop: threading.Event) -> None:
        self._peers, self._stop = peers, stop
        self._gap = self._left = 1
        self._polled, self._waited = time.monotonic(), 0.0

    def poll(self, save: bool = False) -> Decision:
        if self._peers.size == 1:
            return Decision(self._stop.is_set(), save)
        self._left -= 1
        if self._left:
            return Decision()
        began = time.monotonic()
        mine: list = [self._stop.is_set(), save, (began - self._polled) / self._gap, self._waited]
        stop, save, pace, cost = self._peers.fold("stop or save", mine, _combine)
        fitting = int(max(POLL_SECONDS, cost / MOST_SHARE_OF_TIME) / max(pace, 1e-6))
        self._gap = self._left = max(1, min(fitting, 2 * self._gap, MOST_STEPS_BETWEEN_POLLS))
        self._polled = time.monotonic()
        self._waited = self._polled - began
        return Decision(bool(stop), bool(save))


def _combine(a: list, b: list) -> list:
    """The shortest wait is the cost of a poll: the other ranks also waited for that one."""
    return [*map(max, a[:3], b[:3]), min(a[3], b[3])]
