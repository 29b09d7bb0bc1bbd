"""Keeps the joblib launcher's worker processes from changing a job or outliving the sweep."""

import os
import signal
import threading
import time

from trainkeel.base.errors import FAILED
from trainkeel.cluster.signals import STOP_SIGNALS


def override() -> str:
    """Has joblib call `prepare` in each of its workers."""
    limits = ",".join(name for name in os.environ if _limits_threads(name))
    arguments = f"sweeper:{os.getpid()},own_limits:[{limits}]"
    return (
        f"++hydra.launcher.initializer={{_target_:{__name__}.prepare,_partial_:true,{arguments}}}"
    )


def prepare(sweeper: int, own_limits: list[str]) -> None:
    # joblib limits threads, which changes the order of sums, and so a job's last bits.
    for name in [name for name in os.environ if _limits_threads(name) and name not in own_limits]:
        del os.environ[name]
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # jobs share the cores, so don't spin

    # If Ctrl-C ended an idle worker, joblib would kill the others before their jobs had saved.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    def leave_with_the_sweeper() -> None:
        while os.getppid() == sweeper:
            time.sleep(0.1)
        os._exit(FAILED)

    threading.Thread(target=leave_with_the_sweeper, daemon=True).start()


def _limits_threads(name: str) -> bool:
    return name.endswith(("_NUM_THREADS", "_MAXIMUM_THREADS"))
