"""What Hydra's launcher plugins need.

joblib's workers must not change a job or outlive the sweep. Under submitit, each task launches one
rank, and a signal may ask for a requeue.
"""

import atexit
import os
import signal
import sys
import zlib

from trainkeel.base.errors import FINISHED, PREEMPTED
from trainkeel.cluster.placement import Placement
from trainkeel.cluster.signals import STOP_SIGNALS
from trainkeel.config.job import exit_with_parent


def joblib_override() -> str:
    """The override that has joblib call `init_worker` in each of its workers."""
    limits = ",".join(name for name in os.environ if _limits_threads(name))
    arguments = f"sweeper:{os.getpid()},own_limits:[{limits}]"
    initializer = f"_target_:{__name__}.init_worker,_partial_:true,{arguments}"
    return f"++hydra.launcher.initializer={{{initializer}}}"


def init_worker(sweeper: int, own_limits: list[str]) -> None:
    # joblib limits threads, which changes the order of sums, and so a job's last bits.
    for name in [name for name in os.environ if _limits_threads(name) and name not in own_limits]:
        del os.environ[name]
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # jobs share the cores, so don't spin

    # If Ctrl-C ended an idle worker, joblib would kill the others before their jobs had saved.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    exit_with_parent(sweeper)


def _limits_threads(name: str) -> bool:
    return name.endswith(("_NUM_THREADS", "_MAXIMUM_THREADS"))


def under_submitit() -> bool:
    """Not the environment alone, which a sweep that a submitit job starts would inherit."""
    return "submitit.core.submission" in sys.modules and "SUBMITIT_FOLDER" in os.environ


def set_task_placement() -> None:
    """submitit's local executor describes its tasks in variables of its own."""
    size = int(os.environ.get("SUBMITIT_LOCAL_NTASKS", 1))
    if size > 1:
        rank = int(os.environ["SUBMITIT_LOCAL_GLOBALID"])
        port = 20000 + zlib.crc32(os.environ["SUBMITIT_LOCAL_JOB_ID"].encode()) % 10000
        os.environ.update(Placement(rank, size, rank, size, port=port).environment())


def submitit_signals() -> tuple[int, ...]:
    """submitit would exit on its own signal before the job had saved, and ignores SIGTERM."""
    return (*STOP_SIGNALS, _requeue_signal())


def requeue_or_exit(exit_code: int, received: list[int], rank: int) -> None:
    """Call with submitit's handlers back in place. Returns unless the job may run again."""
    if exit_code == PREEMPTED and _requeue_signal() in received:
        from submitit.core.utils import UncompletedJobError

        try:
            signal.raise_signal(_requeue_signal())  # on rank 0, submitit requeues and exits
        except UncompletedJobError as error:
            print(error, file=sys.stderr)
    elif exit_code == PREEMPTED and signal.SIGTERM in received and "SLURM_JOB_ID" in os.environ:
        sys.exit(PREEMPTED)  # leaves no result, as Slurm itself requeues a job that it preempts
    if exit_code != FINISHED and rank == 0:
        atexit.register(os._exit, exit_code)  # for Slurm to see, once submitit has sent the result


def _requeue_signal() -> int:
    return signal.Signals[f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"]
