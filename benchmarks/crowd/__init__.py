"""A backend for train.py that runs the real job and watchdog of many ranks, each in a thread.

It marks what they asked of their store. In a new run, the last rank is late for one step and fails
in another. The same command then resumes, and finishes.
"""

import logging
import os
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from benchmarks.board import Board, CountingStore
from benchmarks.crowd.parts import NoFramework, here
from benchmarks.marks import mark
from trainkeel.cluster import Peers, signals
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.failure import Failure
from trainkeel.cluster.watchdog import Watchdog
from trainkeel.engine.session import Session
from trainkeel.jobs import train_job
from trainkeel.safety import readiness

FAILS_AT = 25  # a step that is logged, so that the others wait for it
LATE_AT = 5
SAVES = 2  # before the failure


class Crowd(NoFramework):
    def __init__(self, ranks: int, late_by: float, settings: Any, placement: Any) -> None:
        super().__init__(Peers())
        self.jobs = {"train": self._train}
        self._ranks, self._late_by, self._board = ranks, late_by, Board()
        self._verdicts: dict[int, Failure | None] = {}  # of the ranks that have ended
        self._ended = threading.Semaphore(0)
        self._failed = self._resumes = False
        self._load = 0.0

    def _train(self, session: Session) -> NoReturn:
        logging.disable(logging.INFO)
        # The worst case, in which no agreement covers several steps. Else the pace would decide.
        readiness.MOST_BATCHES_AHEAD = signals.MOST_STEPS_BETWEEN_POLLS = 1
        self._resumes = (session.path / "result.json").exists()
        for rank in range(self._ranks):
            threading.Thread(target=self._run, args=(session, rank), name="rank").start()
        for _ in range(self._ranks):
            self._ended.acquire()
        with (board := self._board).lock:
            counts = {
                kind: {
                    "calls": calls.total() / self._ranks,
                    "busiest": max(calls.values()),
                    "bytes": board.bytes[kind] / self._ranks,
                }
                for kind, calls in board.calls.items()
            }
        verdicts = sorted({str(verdict) for verdict in self._verdicts.values() if verdict})
        mark("crowd", counts=counts, load=self._load, verdicts=verdicts)
        os._exit(0)

    def _run(self, whole: Session, rank: int) -> None:
        """What launch/worker.py does for a process."""
        here.rank, cluster = rank, whole.config.cluster
        activity = Activity(cluster.startup_timeout)
        store = CountingStore(self._board, rank, partial(self._kind, rank, activity))
        peers = Peers(rank, self._ranks, store, prefix="crowd")
        timeouts = cluster.heartbeat_timeout, cluster.stall_timeout
        watchdog = Watchdog(activity, *timeouts, end=partial(self._end, rank))
        watchdog.watch(peers, sibling=rank + 1)
        session = replace(
            whole, runtime=NoFramework(peers, partial(self._misbehave, peers)), activity=activity,
            began=lambda: None, on_failure=ExitStack(),
        )  # fmt: skip
        try:
            session.check_same_config()
            train_job.train(session)
            watchdog.leave()
        except Exception as error:
            watchdog.fail(Failure.of(error, rank, activity))
        self._end(rank, None, False)

    def _misbehave(self, peers: Peers, step: int) -> None:
        if peers.rank < peers.size - 1 or self._resumes:
            return
        if step == LATE_AT and self._late_by:
            time.sleep(self._late_by / 4)  # until the others have settled down to wait
            before = self._all_calls()
            time.sleep(self._late_by)
            self._load = (self._all_calls() - before) / self._late_by
        if step == FAILS_AT:
            while any(thread.name == "checkpoint" for thread in threading.enumerate()):
                time.sleep(0.01)  # so that the last save is counted whole
            self._failed = True
            raise OSError("planted fault")

    def _all_calls(self) -> int:
        with self._board.lock:
            return sum(calls.total() for calls in self._board.calls.values())

    def _kind(self, rank: int, activity: Activity, key: str, timed_out: bool) -> str:
        """Heartbeats and renewed waits depend on time, and are measured as a rate instead."""
        thread = threading.current_thread().name
        if rank in self._verdicts:
            return "after its end"
        if thread == "heartbeat":
            return "timed"
        if key.startswith("watchdog"):
            return "failure" if self._failed else "leaving"
        if timed_out or "/here/" in key:
            return "timed"
        if thread == "checkpoint" or (thread == "rank" and activity.phase == "save"):
            return "save"
        return "start" if activity.phase == "start-up" else "step"

    def _end(self, rank: int, verdict: Failure | None, report: bool) -> NoReturn:
        self._verdicts[rank] = verdict
        self._ended.release()
        while True:
            time.sleep(3600)
