"""A job under submitit, where each task launches one rank, and a signal may ask for a requeue."""

import atexit
import os
import signal
import sys
import zlib

from trainkeel.base.errors import FINISHED, PREEMPTED
from trainkeel.cluster.placement import Placement
from trainkeel.cluster.signals import STOP_SIGNALS


def under_submitit() -> bool:
    """Not the environment alone, which a sweep that a submitit job starts would inherit."""
    return "submitit.core.submission" in sys.modules and "SUBMITIT_FOLDER" in os.environ


def join_tasks() -> None:
    """submitit's local executor describes its tasks in variables of its own."""
    size = int(os.environ.get("SUBMITIT_LOCAL_NTASKS", 1))
    if size > 1:
        rank = int(os.environ["SUBMITIT_LOCAL_GLOBALID"])
        port = 20000 + zlib.crc32(os.environ["SUBMITIT_LOCAL_JOB_ID"].encode()) % 10000
        os.environ.update(Placement(rank, size, rank, size, port=port).environment())


def stop_signals() -> tuple[int, ...]:
    """submitit would exit on its own signal before the job had saved, and ignores SIGTERM."""
    return (*STOP_SIGNALS, _requeue_signal())


def leave(exit_code: int, received: list[int], rank: int) -> None:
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
