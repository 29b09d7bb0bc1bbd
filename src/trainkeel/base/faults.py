"""Faults on demand, for the drill and the tests. Without TRAINKEEL_FAULT, `trip` does nothing."""

import json
import os
import signal
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

VARIABLE = "TRAINKEEL_FAULT"


@dataclass(frozen=True)
class Fault:
    action: Literal["raise", "hang", "sleep", "SIGKILL", "SIGSTOP", "SIGTERM", "SIGINT", "SIGUSR1"]
    point: Literal["read", "step", "save", "evaluation"]
    at: int  # the step; in an evaluation, the batch
    rank: int = 0
    seconds: float = 0.0  # how long "sleep" lasts
    marker: str | None = None  # a file made as it fires, so that a restart passes unharmed

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}


_planned = Fault(**json.loads(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None


def are_planned() -> bool:
    return _planned is not None


def trip(point: str, at: int) -> None:
    fault = _planned
    if fault is None or (point, at) != (fault.point, fault.at):
        return
    if int(os.environ.get("RANK", 0)) != fault.rank:
        return
    if fault.marker:
        if Path(fault.marker).exists():
            return
        Path(fault.marker).touch()
    if fault.action == "raise":
        raise OSError(f"planted fault in {point} {at}")
    if fault.action in ("hang", "sleep"):
        time.sleep(fault.seconds if fault.action == "sleep" else 1e6)
    else:
        os.kill(os.getpid(), signal.Signals[fault.action])
