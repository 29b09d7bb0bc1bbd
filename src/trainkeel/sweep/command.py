"""The process that runs a sweep: it hands the jobs to Hydra, and tells how they ended."""

import os
import shlex
import shutil
import signal
import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from omegaconf import DictConfig

from trainkeel.base.errors import FAILED, FINISHED, INTERRUPTED, PREEMPTED, UsageError, describe
from trainkeel.base.secrecy import printable
from trainkeel.cluster.signals import STOP_SIGNALS
from trainkeel.config.compose import quote, run_hydra, store_typed_secrets
from trainkeel.config.job import python_path
from trainkeel.launch.jobs import arguments, without_key
from trainkeel.launch.launcher import handling_signals
from trainkeel.sweep.job import Halt, Halted, run_job
from trainkeel.sweep.plan import Sweep, hydra_overrides, plan
from trainkeel.sweep.records import overall_exit_code, read_records, summary


def run_sweep(
    kind: str, args: list[str], program: list[str], conf: Path, config: DictConfig
) -> int:
    """`config` is what Hydra composed from `args`, without the keys that vary."""
    sweep = plan(kind, program, config)
    created = _create_folder(sweep)
    os.environ["PYTHONPATH"] = python_path()  # for submitit's tasks
    hydra_args = [*arguments(kind, args, conf), *hydra_overrides(sweep, config)]

    def task(composed: DictConfig) -> float | Halt | None:
        return run_job(sweep, composed)

    problem: BaseException | None = None
    try:
        with _stopping_on_signals(sweep), suppress(Halted):
            run_hydra(conf, kind, hydra_args, task)
    except (Exception, KeyboardInterrupt) as error:
        problem = error
    records, stopped = read_records(sweep), sweep.is_stopping()
    if problem is None or isinstance(problem, UsageError):  # otherwise jobs may still be queued
        shutil.rmtree(sweep.mailbox, ignore_errors=True)
    if isinstance(problem, UsageError) and not records:
        _remove_folder(sweep, created)
        raise problem

    if records:
        print(printable(summary(sweep, records)), flush=True)
    code = overall_exit_code(records)
    if isinstance(problem, KeyboardInterrupt):
        code = INTERRUPTED
    elif problem:
        print(f"Hydra ended the sweep with {describe(problem)}", file=sys.stderr)
        code = FAILED
    elif stopped and sweep.direction:
        code = code or PREEMPTED  # the search has trials left
    if code != FINISHED:
        folder = f"hydra.sweep.dir={quote(str(sweep.folder))}"
        again = [*store_typed_secrets(without_key(args, "hydra.sweep.dir")), folder]
        print(f"To continue the sweep:\n  {shlex.join([*program, *again])}")
    return code


def _create_folder(sweep: Sweep) -> list[Path]:
    """Returns the folders that it had to create, innermost first."""
    created = [path for path in (sweep.folder, *sweep.folder.parents) if not os.path.exists(path)]
    try:
        sweep.mailbox.mkdir(parents=True)
    except OSError as error:
        message = f"Can't use {sweep.folder}: {error.strerror}. Check hydra.sweep.dir."
        raise UsageError(message) from None
    return created


def _remove_folder(sweep: Sweep, created: list[Path]) -> None:
    if created:
        (sweep.folder / "multirun.yaml").unlink(missing_ok=True)
    with suppress(OSError):
        for path in created:
            path.rmdir()


def _stopping_on_signals(sweep: Sweep) -> AbstractContextManager[None]:
    interrupted = False

    def handle(number: int) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        sweep.stop()
        hint = " Press Ctrl-C again to leave at once." if interrupted else ""
        with suppress(OSError):
            os.write(2, f"\nSaving the running jobs, and starting no more.{hint}\n".encode())

    return handling_signals(STOP_SIGNALS, handle)
