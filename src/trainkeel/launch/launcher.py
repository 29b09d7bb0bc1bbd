"""Runs a job in this process, or in fresh local ones, and sees that none outlives it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trainkeel.base.errors import BAD_INPUT, FAILED, FINISHED, INTERRUPTED, PREEMPTED
from trainkeel.base.secrecy import filter_output
from trainkeel.cluster.activity import read_note
from trainkeel.cluster.failure import Failure
from trainkeel.cluster.placement import Placement, find_placement
from trainkeel.cluster.signals import STOP_SIGNALS, catch_signals
from trainkeel.config.job import WORKER, Job
from trainkeel.run.folder import record_failure

LAUNCH = [sys.executable, "-P", "-m", "trainkeel.launch.launcher"]
GRACE_SECONDS = 3.0  # for the other ranks to follow one that has failed


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    failure: Failure | None = None


def start(job: Job) -> int:
    cluster = job.config["cluster"]
    if find_placement().size == 1 and (cluster["processes"] > 1 or cluster["restarts"]):
        return launch(job).exit_code
    from trainkeel.launch.worker import Worker  # a launcher has no need of the engine

    return Worker(job, catch_signals()).run()  # in this process, so that debuggers work


def launch(job: Job, requests: list[int] | None = None) -> Outcome:
    """Starts the job's workers, again after a failure if `cluster.restarts` allows.

    A caller that handles signals itself appends to `requests`: SIGKILL ends the workers at once,
    and any other signal has them save and stop.
    """
    outside = find_placement()
    restarts = job.config["cluster"]["restarts"] if outside.size == 1 else 0
    received = [] if requests is None else requests
    with handling_signals(STOP_SIGNALS if requests is None else (), received.append):
        while True:
            outcome = _attempt(job, outside, received)
            if outcome.failure:
                print(outcome.failure, file=sys.stderr, flush=True)
            if outcome.exit_code != FAILED or restarts == 0 or received:
                return outcome
            restarts -= 1
            print(f"Starting again ({restarts} more restarts allowed).", file=sys.stderr)


def _attempt(job: Job, outside: Placement, received: list[int]) -> Outcome:
    size, port = job.config["cluster"]["processes"], _free_port()
    local = [Placement(rank, size, rank, size, port=port) for rank in range(size)]
    workers: dict[int, subprocess.Popen] = {}
    with tempfile.TemporaryDirectory(prefix="trainkeel-") as name:
        scratch = Path(name)
        job = replace(job, scratch=name, launcher_pid=os.getpid())
        try:
            for placement in [outside] if outside.size > 1 else local:
                workers[placement.rank] = _start_worker(job, placement)
            outcome = _supervise(workers, scratch, received)
        finally:
            for worker in workers.values():
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.pid, signal.SIGKILL)  # the group includes its data workers
                worker.wait()
        if outcome.failure and (scratch / "began").exists():
            folder, attempt_id = ((scratch / note).read_text() for note in ("began", "attempt_id"))
            record_failure(Path(folder), attempt_id, outcome.failure)
    return outcome


def _start_worker(job: Job, placement: Placement) -> subprocess.Popen:
    # The worker inherits the mask, so a signal waits until it can be handled. SIGUSR2 stays
    # blocked: it is submitit's, but Slurm sends it to every process of the job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, signal.SIGUSR2})
    try:
        env = os.environ | placement.environment() | job.environment()
        return subprocess.Popen(WORKER, env=env, stdin=subprocess.DEVNULL, start_new_session=True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _supervise(workers: dict[int, subprocess.Popen], scratch: Path, received: list[int]) -> Outcome:
    deadline, forwarded = float("inf"), False
    while True:
        if received.count(signal.SIGINT) > 1 or signal.SIGKILL in received:
            print("\nStopped at once, without saving.", file=sys.stderr)
            return Outcome(INTERRUPTED)
        if received and not forwarded:
            forwarded = True
            for worker in workers.values():
                worker.terminate()
        ended = {rank: code for rank, w in workers.items() if (code := w.poll()) is not None}
        bad = {rank: code for rank, code in ended.items() if code not in (FINISHED, PREEMPTED)}
        # JAX aborts the others when rank 0 dies, so an abort may be only a consequence.
        if killed := [r for r, code in bad.items() if code < 0 and code != -signal.SIGABRT]:
            return _crash_outcome(killed[0], bad[killed[0]], scratch)
        if bad:
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        elif len(ended) == len(workers):
            return Outcome(max(ended.values()))
        failure = _reported_failure(scratch) if bad else None
        frozen = {failure.rank} if failure and failure.frozen else set()  # it will never follow
        if workers.keys() <= ended.keys() | frozen or time.monotonic() > deadline:
            if failure:
                return Outcome(failure.exit_code, failure)
            rank, code = next(iter(bad.items()))
            if 0 not in workers and code in (FAILED, BAD_INPUT, -signal.SIGABRT):
                return Outcome(max(code, FAILED))  # rank 0's launcher has the cause
            return _crash_outcome(rank, code, scratch)
        time.sleep(0.02)


def _reported_failure(scratch: Path) -> Failure | None:
    path = scratch / "failure.json"
    return Failure(**json.loads(path.read_text())) if path.exists() else None


def _crash_outcome(rank: int, code: int, scratch: Path) -> Outcome:
    phase, step = read_note(scratch / f"rank{rank}")
    message = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    if code == -signal.SIGKILL:
        message += ". If nobody sent that, the system ran out of memory"
    return Outcome(FAILED, Failure(rank, phase, message, step))


@contextmanager
def handling_signals(signals: Sequence[int], handle: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda n, _: handle(n)) for number in signals}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None is C's


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


if __name__ == "__main__":  # for the drill and diff, where even one rank gets a launcher
    filter_output()
    sys.exit(launch(Job.from_environment()).exit_code)
