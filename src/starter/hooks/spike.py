"""Notices a jump in the training loss, and prints the command that replays its step."""

import logging
import shlex
from dataclasses import dataclass
from statistics import median
from typing import Annotated, Any

from pydantic import Field

from trainkeel.engine import LiveRun

log = logging.getLogger(__name__)


@dataclass
class Spike:
    window: Annotated[int, Field(ge=4)] = 32
    threshold: Annotated[float, Field(gt=0)] = 12.0
    every: Annotated[int, Field(ge=1, le=100)] = 50

    def __post_init__(self) -> None:
        self.losses: list[float] = []
        self.seen = 0  # the last step that has been looked at

    def after_step(self, run: LiveRun) -> None:
        for step, loss in run.losses.items():
            if step > self.seen:
                if len(self.losses) == self.window and run.rank == 0 and not run.replaying:
                    self._check(run, step, loss)
                self.losses, self.seen = [*self.losses, loss][-self.window :], step

    def on_finish(self, run: LiveRun) -> None:
        self.after_step(run)

    def _check(self, run: LiveRun, step: int, loss: float) -> None:
        # Medians, so that one spike in the window doesn't hide the next.
        usual = median(self.losses)
        spread = median(abs(earlier - usual) for earlier in self.losses)
        if loss > usual + self.threshold * max(spread, 0.01 * abs(usual)):
            command = shlex.join(["trainkeel", "replay", str(run.path), "--step", str(step)])
            jump = f"The loss jumped from about {usual:.3g} to {loss:.3g} at step {step}."
            log.warning(f"{jump} To see why:\n  {command}")

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses, "seen": self.seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses, self.seen = state["losses"], state["seen"]
