"""How soon every process of a 2-process job has ended after a fault on one of them."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import ROOT
from benchmarks.bench import Bench
from benchmarks.results import Result
from benchmarks.trace import BenchmarkError
from trainkeel.base.errors import FAILED, PREEMPTED
from trainkeel.base.faults import Fault
from trainkeel.config.compose import quote

TARGET_SECONDS = 5
TIMEOUT = 4  # each configured one
MOST_SECONDS = 300
STEP = 45  # after compiling, a save and an evaluation
READ = 375  # reading runs up to 128 batches ahead, and the job first trains on those
JOB = (
    *("experiment=digits", "cluster.processes=2", "train.steps=1000", "train.batch_size=32"),
    "evaluator.batch_size=32",
)
OFTEN = "checkpointer.every=10", "evaluator.every=40"
SELDOM = "checkpointer.every=200", "evaluator.every=200"  # none falls between a read and its step


class Case(NamedTuple):
    planted: tuple[str, str, int]
    said: str  # by a job that has ended for this cause
    timeout_key: str | None = None


CASES = {
    "read": Case(("raise", "read", READ), "planted fault in read"),
    "step": Case(("raise", "step", STEP), "planted fault in step"),
    "save": Case(("raise", "save", 50), "planted fault in save"),
    "evaluation": Case(("raise", "evaluation", 5), "planted fault in evaluation"),
    "SIGKILL": Case(("SIGKILL", "step", STEP), "killed by SIGKILL"),
    "SIGSTOP": Case(("SIGSTOP", "step", STEP), "no heartbeat", "cluster.heartbeat_timeout"),
    "stuck-step": Case(("hang", "step", STEP), "no progress", "cluster.stall_timeout"),
    "stuck-save": Case(("hang", "save", 50), "no progress", "cluster.stall_timeout"),
    "stuck-read": Case(("hang", "read", READ), "didn't read step", "data_readiness.timeout"),
    "SIGTERM": Case(("SIGTERM", "step", STEP), "To continue"),
}


def measure(
    backend: str, bench: Bench, names: Sequence[str], ranks: Sequence[int]
) -> Iterator[Result]:
    """Each fault is planted once on each rank, and the target is on the slower."""
    for name in names:
        seconds, rank = max((_seconds(bench, backend, CASES[name], rank), rank) for rank in ranks)
        measure = f"Fault to the end of all processes: {name}, {backend} (slowest on rank {rank})"
        yield Result(measure, "s", [seconds], target=("≤", TARGET_SECONDS))


def _seconds(bench: Bench, backend: str, case: Case, rank: int) -> float:
    """From the fault, or from the end of its timeout."""
    folder = bench.new_folder()
    fired = folder / "fired"
    fault = Fault(*case.planted, rank, marker=str(fired))
    args = [f"backend={backend}", *JOB, f"run.dir={quote(str(folder / 'run'))}"]
    args += SELDOM if fault.point == "read" else OFTEN
    args += [f"{case.timeout_key}={TIMEOUT}"] if case.timeout_key else []
    try:
        done = subprocess.run(
            [sys.executable, "train.py", *args], cwd=ROOT, timeout=MOST_SECONDS, text=True,
            env=bench.env(warm=True) | fault.environment(),
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise BenchmarkError(f"{fault} hung the job") from None
    ended = time.time()  # the ranks hold the pipe too, so it closes with the last of them
    code = PREEMPTED if fault.action == "SIGTERM" else FAILED
    blamed = code == PREEMPTED or f"Failed on rank {rank}" in done.stdout
    if not (fired.exists() and done.returncode == code and blamed and case.said in done.stdout):
        raise BenchmarkError(f"{fault} ended with {done.returncode}:\n{done.stdout[-3000:]}")
    return ended - fired.stat().st_mtime - (TIMEOUT if case.timeout_key else 0)
