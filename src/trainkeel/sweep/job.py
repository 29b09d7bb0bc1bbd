"""One job of a sweep, in whichever process Hydra's launcher gave it."""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from trainkeel.base.errors import BAD_INPUT, FAILED, FINISHED, PREEMPTED, UsageError, describe
from trainkeel.base.secrecy import filter_output
from trainkeel.cluster.placement import find_placement
from trainkeel.config.job import Job
from trainkeel.launch.jobs import make_job, resolved_overrides
from trainkeel.launch.launcher import GRACE_SECONDS, handling_signals, launch
from trainkeel.run.attempts import read_attempts
from trainkeel.run.folder import read_result
from trainkeel.sweep import launchers
from trainkeel.sweep.folders import JobFolder, identity
from trainkeel.sweep.plan import Sweep
from trainkeel.sweep.records import Record

POLL_SECONDS = 0.25
POLL_SECONDS_ON_SLURM = 2.0  # where many ranks share one file server


class Halted(BaseException):
    """Optuna's sweeper would go on after any Exception."""


class Halt:
    """A result that ends a search as the sweeper reads it, once the other jobs have saved."""

    def __float__(self) -> float:
        raise Halted


def run_job(sweep: Sweep, composed: DictConfig) -> float | Halt | None:
    """Returns the monitored metric to Hydra. Never raises, since that would end the sweep."""
    filter_output()  # the launcher may have started a process for it
    if submitted := launchers.under_submitit():
        launchers.set_task_placement()
        sys.path[:] = sweep.import_path
    hydra, rank = HydraConfig.get(), find_placement().rank
    values = identity(resolved_overrides(hydra.overrides.task, composed), sweep.varied, sweep.kind)
    folder = JobFolder.of(sweep, composed, hydra, values)
    record = Record(hydra.job.num, folder.name, [f"{k}={v}" for k, v in values.items()])

    received: list[int] = []
    with handling_signals(launchers.submitit_signals() if submitted else (), received.append):
        try:
            job = make_job(sweep.kind, composed, hydra, sweep.program)
            _run(sweep, folder.apply(job, composed, hydra), record, rank, received)
        except Exception as error:
            record.status, record.error = "failed", describe(error)
            record.exit_code = BAD_INPUT if isinstance(error, UsageError) else FAILED
            print(f"Error: {record.error}", file=sys.stderr)
        if record.status in ("failed", "not started"):
            _tell_other_tasks(sweep, record)
        if rank == 0:
            record.end(sweep)
    if submitted:
        launchers.requeue_or_exit(record.exit_code, [] if sweep.is_stopping() else received, rank)
    if sweep.is_stopping():
        return Halt()
    return record.value if record.exit_code == FINISHED else None


def _run(sweep: Sweep, job: Job, record: Record, rank: int, received: list[int]) -> None:
    """A finished job starts too: only by opening its data can it tell that nothing has changed."""
    if sweep.is_stopping():
        record.status, record.exit_code = "not started", PREEMPTED
        return
    before = _attempts_if_finished(job)
    if rank == 0:
        record.begin(sweep)
    record.exit_code, record.error = _launch(sweep, job, record.number, received)
    record.status = {FINISHED: "finished", PREEMPTED: "stopped"}.get(record.exit_code, "failed")
    if record.exit_code == FINISHED and before and before == _attempts_if_finished(job):
        record.status = "skipped"
    if rank == 0 and record.exit_code in (FINISHED, PREEMPTED):
        _record_metric(sweep, job, record)


def _launch(sweep: Sweep, job: Job, number: int, received: list[int]) -> tuple[int, str | None]:
    error_file = _error_file(sweep, number)
    with _forwarding_stops(sweep, error_file, received):
        outcome = launch(job, received)
    if outcome.exit_code in (FINISHED, PREEMPTED):
        return outcome.exit_code, None
    reported = error_file.read_text() if error_file.exists() else ""
    error = reported or str(outcome.failure or "").removeprefix("Error: ")
    if not error and find_placement().rank == 0:
        error = "Another task ended without saying why. See the logs in .submitit/."
    return BAD_INPUT if outcome.exit_code == BAD_INPUT else FAILED, error


def _tell_other_tasks(sweep: Sweep, record: Record) -> None:
    """A rank that ends before it has joined the others would leave them waiting."""
    with suppress(OSError), _error_file(sweep, record.number).open("a") as error_file:
        error_file.write("" if error_file.tell() else record.error or "")


def _error_file(sweep: Sweep, number: int) -> Path:
    return sweep.mailbox / f"{number}.{os.environ.get('SLURM_RESTART_COUNT', 0)}.ended"


@contextmanager
def _forwarding_stops(sweep: Sweep, error_file: Path, received: list[int]) -> Iterator[None]:
    done = threading.Event()
    seconds = POLL_SECONDS_ON_SLURM if "SLURM_JOB_ID" in os.environ else POLL_SECONDS

    def watch() -> None:
        while not done.wait(seconds):
            if not received and sweep.is_stopping():
                received.append(signal.SIGTERM)
            if error_file.exists() and not done.wait(GRACE_SECONDS):
                received.append(signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _attempts_if_finished(job: Job) -> int | None:
    folder = Path(job.config["run"]["dir"])
    finished = job.kind == "train" and read_result(folder).get("status") == "finished"
    return len(read_attempts(folder)) if finished else None


def _record_metric(sweep: Sweep, job: Job, record: Record) -> None:
    metric = job.config["train"]["monitor"]
    if job.kind == "eval":
        if record.exit_code == FINISHED:
            output = json.loads(Path(job.config["output"]).expanduser().read_bytes())
            record.metric, record.value = metric, output["metrics"].get(metric)
    elif best := read_result(Path(job.config["run"]["dir"])).get("best"):
        record.metric, record.value = best["metric"], best["value"]
        if sweep.direction and not sweep.direction.startswith(best["mode"]):
            sweep.stop()
            raise UsageError(
                f"The search would {sweep.direction} {metric}, whose best is its {best['mode']}. "
                f"Set hydra.sweeper.direction={best['mode']}imize."
            )
