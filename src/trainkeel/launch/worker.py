"""One rank's process: it joins the others, does the job, and exits whatever happens."""

import ctypes
import faulthandler
import gc
import json
import logging
import multiprocessing
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, NoReturn

from trainkeel.base.errors import FINISHED, PREEMPTED, UsageError
from trainkeel.base.files import write_atomically
from trainkeel.base.secrecy import filter_output
from trainkeel.base.undo import after_job
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.failure import Failure
from trainkeel.cluster.gpus import driver_cuda_version, visible_gpus
from trainkeel.cluster.peers import CollectiveError
from trainkeel.cluster.placement import Placement, find_placement
from trainkeel.cluster.signals import STOP_SIGNALS, catch_signals
from trainkeel.cluster.watchdog import Watchdog, in_debugger, main_thread_modules
from trainkeel.config.build import build
from trainkeel.config.compose import quote
from trainkeel.config.job import WORKER, Job, exit_with_parent
from trainkeel.config.schema import BY_KIND, Config
from trainkeel.engine.session import Session
from trainkeel.jobs import batch_job, eval_job, predict_job, replay_job, train_job
from trainkeel.launch.explain import short_traceback, where_set
from trainkeel.run.folder import read_result, record_failure
from trainkeel.run.logs import RankLog

log = logging.getLogger("trainkeel.launch.worker")

JOBS = {
    "train": train_job.train,
    "eval": eval_job.evaluate,
    "predict": predict_job.predict,
    "batch": batch_job.show_batch,
    "replay": replay_job.replay_step,
}
CLEANUP_SECONDS = 35.0
FAILED_RANK_SECONDS = 1.0  # for it to report the cause itself, before another rank does
OTHER_RANKS_SECONDS = 1.0  # for them to read a refusal from rank 0's store, and leave before it
EXIT_SECONDS = 3.0  # for leftover threads and children, once the program has ended
MOST_XLA_THREADS = 64
PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self, job: Job, stop: threading.Event) -> None:
        self.job, self.stop = job, stop
        self.placement = self._launched_as = find_placement()
        self.config = BY_KIND.get(job.kind, Config).model_validate(job.config)
        self.scratch = Path(job.scratch) if job.scratch else None
        cluster, rank = self.config.cluster, self.placement.rank
        self.log = RankLog(rank)
        self.activity = Activity(
            cluster.startup_timeout, self.scratch and self.scratch / f"rank{rank}"
        )
        timeouts = cluster.heartbeat_timeout, cluster.stall_timeout
        self.watchdog = Watchdog(self.activity, *timeouts, end=self._end)
        self.session: Session | None = None
        self._log_file: IO[str] | None = None
        self._traceback = self._attempt_id = ""

    def run(self) -> int:
        before = blocking_exit()
        try:
            status = self._work(session := self._join())
        except BaseException as error:
            if in_debugger():
                raise
            self._fail(error)
        code = PREEMPTED if status == "preempted" else FINISHED
        if session.peers.size > 1:
            exit_now(code)  # frameworks' own exit handlers can wait for ranks that have left
        exit_despite_leftovers(code, before)
        gc.freeze()  # spares the interpreter's exit a long, useless collection
        return code

    def _work(self, session: Session) -> str:
        check_device(self.config, session.on_gpu, session.peers.rank)
        if self.job.kind in ("eval", "predict"):  # training says so with its model's size
            log.info(f"Running on {session.devices}.")
        status = {**JOBS, **session.runtime.jobs}[self.job.kind](session)
        if status == "preempted":
            command = [*self.job.command, f"run.dir={quote(str(session.path))}"]
            outside = session.peers.size > self.config.cluster.processes
            how = f", under the same launcher ({session.peers.size} processes)" if outside else ""
            log.info(f"To continue{how}:\n  {shlex.join(command)}")
        self.watchdog.leave()
        session.runtime.close()
        return status

    def _join(self) -> Session:
        config, cluster = self.config, self.config.cluster
        _prepare_environment(config, self.placement)
        if config.train.time_limit:
            left = self.job.created + config.train.time_limit - time.time()
            timer = threading.Timer(left, self.stop.set)
            timer.name, timer.daemon = "time limit", True
            timer.start()
            after_job(timer.cancel)
        node = config.backend.model_dump(by_alias=True, exclude={"framework"}, exclude_unset=True)
        try:
            with _no_garbage_collection():
                runtime = build("backend", node, settings=config, placement=self.placement)
        except UsageError:
            if self.placement.rank == 0 and self.placement.size > 1:
                time.sleep(OTHER_RANKS_SECONDS)
            raise
        peers = runtime.peers
        if (peers.rank, peers.size) != (self.placement.rank, self.placement.size):
            self.placement = Placement(peers.rank, peers.size)  # a TPU pod's, known only now
            self.log = RankLog(peers.rank)
        os.environ.update(RANK=str(peers.rank), WORLD_SIZE=str(peers.size))
        # The watchdog's limits come first, because its messages say more.
        peers.timeout = 2 * (cluster.stall_timeout + cluster.startup_timeout)
        self.watchdog.watch(peers, self.placement.next_local_rank)
        path = str(config.run.dir)
        if not self.job.named_dir:
            path = peers.fold("naming the run folder", path, lambda first, _: first)
        session = Session(
            self.job, config, runtime, self.activity, self.stop, Path(path), self._began
        )
        session.check_same_config()
        self.session = session
        return session

    def _began(self) -> None:
        assert self.session
        self._log_file = self.watchdog.stack_file = self.log.open(self.session.path)
        after_job(self.log.close)
        self._enable_crash_log()
        self._attempt_id = read_result(self.session.path).get("attempt_id", "")
        if self.scratch:
            write_atomically(self.scratch / "attempt_id", self._attempt_id.encode())
            write_atomically(self.scratch / "began", os.fsencode(self.session.path))

    def _enable_crash_log(self) -> None:
        faulthandler.enable(self._log_file or sys.stderr)

    def _dump_stacks(self) -> None:
        if self._log_file:
            faulthandler.dump_traceback(self._log_file)

    def _failure_of(self, error: BaseException) -> Failure:
        log.debug("This rank failed:", exc_info=error)
        failure = Failure.of(error, self.placement.rank, self.activity)
        return replace(failure, message=failure.message + where_set(error, self.job))

    def _fail(self, error: BaseException) -> NoReturn:
        rank, failure = self.placement.rank, self._failure_of(error)
        self._traceback = short_traceback(error, self._log_file.name if self._log_file else None)
        if isinstance(error, CollectiveError) and error.ranks and rank not in error.ranks:
            time.sleep(FAILED_RANK_SECONDS)
        self.watchdog.fail(failure)

    def _end(self, failure: Failure, report: bool) -> NoReturn:
        """Runs once, in whichever thread learns of the failure."""
        try:
            log.debug(str(failure))
            if not self._traceback:
                self._dump_stacks()
            if self.session:
                cleanup = threading.Thread(target=self.session.on_failure.close, daemon=True)
                cleanup.start()
                cleanup.join(CLEANUP_SECONDS if self.session.peers.size == 1 else 1.0)
            if job := self._with_more_microbatches(failure):
                self._start_again(job)
            elif failure.rank == self.placement.rank and not failure.needs_smaller_step:
                sys.stderr.write(self._traceback)
            if report or not self.session:
                self._report(failure)
        finally:
            exit_now(failure.exit_code)

    def _report(self, failure: Failure) -> None:
        if self.scratch:  # the launcher prints it, unless it has seen a rank being killed
            write_atomically(self.scratch / "failure.json", json.dumps(asdict(failure)).encode())
        else:
            print(failure, file=sys.stderr)
        if self.session and self._log_file:
            record_failure(self.session.path, self._attempt_id, failure)

    def _with_more_microbatches(self, failure: Failure) -> Job | None:
        """Returns the job to try next, if that may fix the failure."""
        session, train, now = self.session, self.config.train, self.activity.microbatches
        if not (failure.needs_smaller_step and session and train.microbatches == "auto" and now):
            return None
        if now * session.peers.size * session.runtime.devices >= train.batch_size:
            return None
        microbatches = 2 * now
        if session.peers.rank == 0:
            log.warning(
                f"Out of memory. Continuing with {microbatches} microbatches. That changes a loss "
                "which compares rows, so such a task should set coupled_rows = True."
            )
        config = self.job.config | {"run": self.job.config["run"] | {"dir": str(session.path)}}
        return replace(self.job, config=config, named_dir=True, microbatches=microbatches)

    def _start_again(self, job: Job) -> None:
        """Each rank replaces its own process, which frees all memory under any launcher."""
        _kill_children()
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                os.set_inheritable(descriptor, descriptor <= 2)
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if self.stop.is_set():
            signal.raise_signal(signal.SIGTERM)  # stays pending, for the new process
        os.execve(
            WORKER[0], WORKER, os.environ | self._launched_as.environment() | job.environment()
        )


def _prepare_environment(config: Config, placement: Placement) -> None:
    """Sets the variables that frameworks read on import. The user's own settings win."""
    os.environ.update(placement.environment() if placement.size > 1 else {})
    if config.cluster.device == "cpu":  # for the user's code too, which may ask for a GPU itself
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    defaults = {"TF_CPP_MIN_LOG_LEVEL": "3", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    defaults["TF_ENABLE_ONEDNN_OPTS"] = "0"  # Kauldron loads TensorFlow, which would announce it
    if config.train.deterministic:  # a ring sums in one order, which the topology decides
        defaults["NCCL_ALGO"] = "Ring"
    if placement.size > 1 and placement.on_loopback:
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
    if placement.local_size > 1:
        machine = os.cpu_count() or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
        threads = str(max(1, min(allowed, machine // placement.local_size)))
        defaults |= {"OMP_NUM_THREADS": threads, "PJRT_NPROC": threads}
    if slices := config.train.slices:
        # A CPU's rounding depends on its threads. XLA has at least one for each simulated device.
        defaults |= {"OMP_NUM_THREADS": "1", "PJRT_NPROC": str(min(slices, MOST_XLA_THREADS))}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A framework's import makes millions of lasting objects, which each collection would scan."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def check_device(config: Config, on_gpu: bool, rank: int) -> None:
    """Refuses or warns if the job doesn't run where cluster.device asks."""
    wanted, framework = config.cluster.device, config.backend.framework
    if on_gpu or wanted == "cpu" or (wanted == "auto" and rank > 0):
        return
    hidden_by = _hiding_variable(framework)
    if hidden_by or not (gpus := visible_gpus()):
        if wanted == "gpu":
            why = f"{hidden_by} hides any GPU" if hidden_by else f"{framework} finds no GPU here"
            raise UsageError(f"cluster.device=gpu, but {why}. To run without one, set it to auto.")
        return
    problem = f"{framework} can't use this machine's {gpus[0].name}"
    if wanted == "gpu":
        raise UsageError(f"cluster.device=gpu, but {problem}. {_cuda_fix(framework)}")
    log.warning(
        f"{problem}, so this job runs on the CPU. {_cuda_fix(framework)} "
        "If you want the CPU, add cluster.device=cpu."
    )


def _hiding_variable(framework: str) -> str | None:
    """The variable with which the user has hidden the GPU, if there is one."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r}"
    if framework == "jax" and os.environ.get("JAX_PLATFORMS") == "cpu":
        return "JAX_PLATFORMS=cpu"
    return None


def _cuda_fix(framework: str) -> str:
    cuda = driver_cuda_version()
    if cuda is None:
        return "Fix NVIDIA's driver first: nvidia-smi doesn't answer."
    if cuda < 12:
        return f"The driver supports only CUDA {cuda}. Update it to one for CUDA 12 or later."
    if framework == "jax":
        extra = "cuda" if cuda >= 13 else "cuda12"
        return (
            f"Install its CUDA build: pip install -e '.[{extra}]'. If you have, "
            "python -c 'import jax; jax.devices()' shows what is wrong."
        )
    return f"Install a build of {framework} for CUDA {cuda} or earlier."


def exit_now(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    _kill_children()
    os._exit(code)


def _kill_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()


def blocking_exit() -> set[object]:
    """The threads and child processes that Python would wait for at its exit."""
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    return {*threads, *multiprocessing.active_children()}


def exit_despite_leftovers(code: int, before: set[object]) -> None:
    """For a job in the caller's own process. `before` is what `blocking_exit` gave as it began."""
    ours = blocking_exit() - before

    def watch() -> None:
        while "__main__" in main_thread_modules():  # the program hasn't run its last line
            time.sleep(0.1)
        time.sleep(EXIT_SECONDS)
        while blocking_exit() & before - {threading.main_thread()}:  # the caller's own work
            time.sleep(0.1)
        if blocking_exit() & ours:
            exit_now(code)

    if ours:
        threading.Thread(target=watch, name="exit", daemon=True).start()


if __name__ == "__main__":
    filter_output()
    received = Job.from_environment()
    sys.path[:] = received.import_path
    if received.launcher_pid:
        if sys.platform == "linux":  # works on a frozen process too
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        exit_with_parent(received.launcher_pid)
    exit_now(Worker(received, catch_signals()).run())
