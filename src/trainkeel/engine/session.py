"""One process's share of a job, once it has joined the other ranks."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from trainkeel.cluster.activity import Activity
from trainkeel.cluster.collective import assert_same
from trainkeel.cluster.peers import Peers
from trainkeel.config.job import Job
from trainkeel.config.keys import flatten, has_role
from trainkeel.config.schema import PER_MACHINE, Config
from trainkeel.engine.runtime import Runtime


@dataclass(frozen=True)
class Session:
    job: Job
    config: Config
    runtime: Runtime
    activity: Activity
    stop: threading.Event  # set by a signal or the time limit, on this rank only
    path: Path  # the run folder
    began: Callable[[], None]  # to call once the folder may be written
    on_failure: ExitStack = field(default_factory=ExitStack)  # unwound before the process ends

    @property
    def peers(self) -> Peers:
        return self.runtime.peers

    @property
    def on_gpu(self) -> bool:
        return not self.runtime.device_kind.startswith(("cpu", "TPU"))

    @property
    def devices(self) -> str:
        """All ranks' devices, in words."""
        size = self.peers.size
        devices = f"{self.runtime.devices * size} x {self.runtime.device_kind}"
        return f"{devices} in {size} processes" if size > 1 else devices

    def check_same_config(self) -> None:
        keys = {k: v for k, v in flatten(self.job.config).items() if not has_role(k, PER_MACHINE)}
        assert_same(self.peers, "the config", keys)
