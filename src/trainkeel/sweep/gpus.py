"""GPUs of their own for jobs that run side by side.

A job holds a lock for each of its GPUs, so they are free again however it ends.
"""

import fcntl
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override

from trainkeel.base.errors import UsageError
from trainkeel.base.files import try_lock
from trainkeel.cluster.gpus import visible_gpus

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Gpus:
    names: list[str]  # those to hand out, as CUDA_VISIBLE_DEVICES has them
    per_job: int | None

    @classmethod
    def under(cls, launcher: Any, per_job: int | None) -> "Gpus":
        if per_job and "submitit" in launcher._target_:
            raise UsageError(
                "This launcher hands out the GPUs itself. In place of sweep.gpus_per_job, set "
                "hydra.launcher.gpus_per_node."
            )
        if not (per_job or ("joblib" in launcher._target_ and launcher.n_jobs != 1)):
            return cls([], per_job)
        if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            chosen = ",".join(str(index) for index in range(len(visible_gpus())))
        names = list(itertools.takewhile(lambda name: name not in ("", "-1"), chosen.split(",")))
        if names and per_job is None:
            print("Each job waits for GPUs of its own. To share them, add sweep.gpus_per_job=0.")
        return cls([name.strip() for name in names], per_job)

    def needed(self, config: dict[str, Any]) -> int:
        """Returns how many GPUs a job gets. With 0, it sees what the sweep does."""
        processes, count = config["cluster"]["processes"], len(self.names)
        if config["cluster"].get("device") == "cpu" or self.per_job == 0:
            return 0
        if self.per_job is None:
            return min(processes, count)
        if self.per_job > count:
            raise UsageError(
                f"sweep.gpus_per_job={self.per_job}, but the sweep sees {count} GPUs. Lower it, "
                "or check CUDA_VISIBLE_DEVICES."
            )
        if self.per_job < processes:
            raise UsageError(
                f"sweep.gpus_per_job={self.per_job} is too few for cluster.processes={processes}. "
                "Give each process a GPU."
            )
        return self.per_job

    @contextmanager
    def reserved(
        self, config: dict[str, Any], locks: Path, is_stopping: Callable[[], bool]
    ) -> Iterator[None]:
        """Waits until the job has its GPUs, and hides the others from what is started meanwhile."""
        taken: list[int] = []
        with ExitStack() as stack:
            if needed := self.needed(config):
                # One job gathers at a time, or two could each hold a part of what both need.
                with (locks / "turn.lock").open("a") as turn:
                    fcntl.lockf(turn, fcntl.LOCK_EX)
                    while len(taken) < needed and not is_stopping():
                        for index in (i for i in range(len(self.names)) if i not in taken):
                            if len(taken) < needed and (lock := try_lock(locks / f"{index}.lock")):
                                stack.enter_context(lock)
                                taken.append(index)
                        time.sleep(POLL_SECONDS if len(taken) < needed else 0)
                names = ",".join(self.names[index] for index in sorted(taken))
                stack.enter_context(env_override({"CUDA_VISIBLE_DEVICES": names}))
            yield
