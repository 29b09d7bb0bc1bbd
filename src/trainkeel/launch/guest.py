"""A job in a process that outlives it, such as a notebook's: it raises, and puts all back."""

import gc
import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from trainkeel.base.errors import BAD_INPUT, FAILED, RunError, UsageError, causes
from trainkeel.base.rng import preserve_rng_state
from trainkeel.base.undo import after_job, undoing
from trainkeel.cluster.failure import Failure
from trainkeel.cluster.placement import find_placement
from trainkeel.cluster.signals import STOP_SIGNALS
from trainkeel.config.job import Job
from trainkeel.config.keys import nodes
from trainkeel.data.cache import forget_fingerprinted_files
from trainkeel.engine.session import Session
from trainkeel.launch.launcher import handling_signals, launch
from trainkeel.launch.worker import Worker
from trainkeel.run import user_code
from trainkeel.run.folder import record_failure

log = logging.getLogger(__name__)

OUR_THREADS = (
    *("watchdog", "time limit", "prefetch", "data worker", "checkpoint", "logger"),
    *("upload", "tidy", "remote request"),
)
SECONDS_FOR_THREADS = 5.0  # one that is stuck in the user's code is then left behind
DETERMINISTIC = "--xla_gpu_deterministic_ops=true"


def run_as_guest(job: Job, work: Callable[[Session], Any] | None = None) -> Any:
    """Does the job, or returns what `work` makes of its session."""
    cluster, received, made = job.config["cluster"], list[int](), None
    in_workers = cluster["processes"] > 1 or cluster["restarts"]
    if not work and job.config["backend"]["framework"] == "jax":  # its threads are set as it starts
        in_workers = in_workers or job.config["train"].get("slices")
    _check_can_be_guest(job, in_workers)
    if in_workers:
        with _catching_signals(received.append):
            outcome = launch(job, received)
        if outcome.failure or outcome.exit_code in (FAILED, BAD_INPUT):
            raise _error_for(outcome.failure or Failure(0, "start-up", "a rank has failed"))
    while not in_workers:
        try:
            with _borrowing_the_process():
                made = Guest(job, received).attempt(work)
            break
        except _Retry as retry:
            job = retry.args[0]
    if received:  # so that a loop over runs, or the cells below, don't go on
        raise KeyboardInterrupt(f"To continue, call it with run.dir={job.config['run']['dir']}")
    return made


class _Retry(Exception):
    """Carries the job that is to follow one that ran out of memory."""


class Guest(Worker):
    xla_flags: str | None = None  # as they were when this process loaded JAX

    def __init__(self, job: Job, received: list[int]) -> None:
        super().__init__(job, threading.Event())
        self._received, self._pid = received, os.getpid()
        self._stall: Failure | None = None
        self._handles_signals = threading.current_thread() is threading.main_thread()
        self._signalling = threading.Lock()
        if received:
            self.stop.set()
        after_job(self.watchdog.stop)

    def attempt(self, work: Callable[[Session], Any] | None) -> Any:
        with _catching_signals(self._on_signal):
            try:
                self._note_xla_flags()
                session = self._join()
                self._note_xla_flags()
                self._check_gpu_settings(session)
                self._note_code()
                return (work or self._work)(session)
            except BaseException as error:
                self._raise(error)
            finally:
                with self._signalling:  # a later signal would end the process
                    self._handles_signals = False

    def _on_signal(self, number: int) -> None:
        if os.getpid() != self._pid:  # in a child that the user's code has forked
            if number == signal.SIGTERM:
                os._exit(FAILED)
        elif self._stall and number == signal.SIGUSR1:
            raise _error_for(self._stall)
        elif number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        else:
            self._received.append(number)
            self.stop.set()
            with suppress(RuntimeError):  # the signal may have come in the middle of a print
                log.info("Saving, then stopping. Interrupt again to stop at once.")

    def _end(self, failure: Failure, report: bool) -> None:  # type: ignore[override]
        """Only the watchdog calls it, after a stall. A signal makes the main thread raise."""
        self.watchdog.stop()
        self._dump_stacks()
        self._stall = failure
        with self._signalling:
            if self._handles_signals:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
            else:
                log.warning(str(failure))

    def _raise(self, error: BaseException) -> NoReturn:
        self.watchdog.stop()
        failure = self._stall or self._failure_of(error)
        if self.session:
            with suppress(Exception):  # the first error is the one to report
                self.session.on_failure.close()
        if job := self._with_more_microbatches(failure):
            raise _Retry(job)
        if self.session and self._log_file:
            with suppress(OSError, RunError):  # the folder is gone, or is another job's
                record_failure(self.session.path, self._attempt_id, failure)
        if isinstance(error, KeyboardInterrupt):
            raise error
        own = (cause for cause in causes(error) if not isinstance(cause, UsageError | RunError))
        raise _error_for(failure) from next(own, error)

    def _enable_crash_log(self) -> None:
        """faulthandler can't say where the caller had it write, so it is left alone."""

    def _note_code(self) -> None:
        for _, node in nodes(self.job.config):
            if str(node.get("_target_")).startswith("__main__."):
                user_code.note_cell(node["_target_"])
        if edited := user_code.edited_since_import():
            log.warning(
                f"This process still runs the code that it imported before {', '.join(edited)} "
                "was edited. For the new code, call importlib.reload, or restart Python."
            )

    def _note_xla_flags(self) -> None:
        if Guest.xla_flags is None and "jax" in sys.modules:
            Guest.xla_flags = os.environ.get("XLA_FLAGS", "")

    def _check_gpu_settings(self, session: Session) -> None:
        """JAX reads these two once, as it starts."""
        if not (session.on_gpu and self.config.backend.framework == "jax"):
            return
        is_too_late = self.config.train.deterministic and DETERMINISTIC not in str(self.xla_flags)
        if is_too_late or self.config.cluster.device == "cpu":
            raise UsageError(
                "JAX was loaded before this call, so train.deterministic=true and "
                "cluster.device=cpu can't take effect. Restart Python, and make this call first."
            )


def _error_for(failure: Failure) -> Exception:
    return UsageError(failure.message) if failure.exit_code == BAD_INPUT else RunError(str(failure))


def _check_can_be_guest(job: Job, in_workers: bool) -> None:
    if find_placement().size > 1:
        raise UsageError(
            "Under torchrun, srun or mpirun, a rank that fails must end its process. Start "
            "train.py there, or call this from one process, with cluster.processes."
        )
    for key, node in nodes(job.config):
        has_readers = key.split(".")[0] == "data" and job.config["data"].get("workers")
        if str(node.get("_target_")).startswith("__main__.") and (in_workers or has_readers):
            raise UsageError(
                f"{key}._target_={node['_target_']} exists only in this process. Move it to a "
                "file, or set cluster.processes=1, cluster.restarts=0 and data.workers=0, and on "
                "JAX train.slices=null."
            )


@contextmanager
def _catching_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Python lets only the main thread do so."""
    is_main = threading.current_thread() is threading.main_thread()
    with handling_signals(STOP_SIGNALS if is_main else (), handle):
        yield


@contextmanager
def _borrowing_the_process() -> Iterator[None]:
    """Puts back what a worker sets. Each part of the job adds its own, with `after_job`."""
    gc.collect()  # an earlier job's arrays may be held in cycles
    forget_fingerprinted_files()
    root, ours = logging.getLogger(), logging.getLogger("trainkeel")
    with preserve_rng_state(), undoing():
        after_job(_restore_environment, dict(os.environ))
        for owner, name in ((sys, "stdout"), (sys, "stderr"), (root, "handlers")):
            after_job(setattr, owner, name, getattr(owner, name))
        root.handlers = []  # or they would be closed
        for logger in (root, ours):
            after_job(logger.setLevel, logger.level)
        after_job(logging.setLogRecordFactory, logging.getLogRecordFactory())
        after_job(logging.captureWarnings, warnings.showwarning.__module__ == "logging")
        after_job(gc.enable if gc.isenabled() else gc.disable)
        if not gc.get_freeze_count():
            after_job(gc.unfreeze)
        after_job(_await_threads, set(threading.enumerate()))
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _await_threads(earlier: set[threading.Thread]) -> None:
    """They have all been told to end by now, but one may start another on its way."""
    deadline = time.monotonic() + SECONDS_FOR_THREADS
    while time.monotonic() < deadline:
        if not any(new.name.startswith(OUR_THREADS) for new in {*threading.enumerate()} - earlier):
            return
        time.sleep(0.005)
