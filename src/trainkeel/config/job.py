"""One request, such as to train, as plain data that a fresh process can take over."""

import json
import os
import sys
import threading
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from trainkeel.base.errors import FAILED

VARIABLE = "TRAINKEEL_JOB"
WORKER = [sys.executable, "-P", "-m", "trainkeel.launch.worker"]


@dataclass(frozen=True)
class Job:
    kind: Literal["train", "eval", "predict", "replay", "batch"]
    config: dict[str, Any]  # checked, and resolved but for its secrets
    command: list[str]  # runs it again, once run.dir is added
    choices: dict[str, Any] = field(default_factory=dict)  # the option taken in each config group
    files: dict[str, str] = field(default_factory=dict)  # the YAML of each of those options
    sweep: str | None = None  # the folder of the sweep that it belongs to
    named_dir: bool = True  # false when run.dir is a default, and rank 0's then holds for all
    microbatches: int | None = None  # under `auto`, once memory has run out
    request: dict[str, Any] = field(default_factory=dict)  # a replay's: see replay.py
    pause_at: int | None = None  # a step at which to save, note train.monitor and exit 0
    created: float = field(default_factory=time.time)  # train.time_limit counts from here
    import_path: list[str] = field(default_factory=lambda: list(sys.path))
    scratch: str | None = None  # where workers leave notes for their launcher
    launcher_pid: int | None = None

    def environment(self) -> dict[str, str]:
        """What a worker needs to take this job over."""
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": python_path()}

    @classmethod
    def from_environment(cls) -> "Job":
        return cls(**json.loads(os.environ.pop(VARIABLE)))


def python_path() -> str:
    """The PYTHONPATH with which another process imports this very copy of the package."""
    path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return os.pathsep.join(filter(None, path))


def exit_with_parent(parent: int) -> None:
    """Ends this process once the one that started it has gone."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(FAILED)

    threading.Thread(target=watch, name="parent", daemon=True).start()
