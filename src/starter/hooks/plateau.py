"""Lowers the learning rate when a metric stops improving."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from trainkeel import UsageError
from trainkeel.engine import LiveRun


@dataclass
class Plateau:
    metric: str = "eval/loss"
    mode: Literal["min", "max"] = "min"
    patience: Annotated[int, Field(ge=0)] = 2
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    threshold: Annotated[float, Field(ge=0)] = 1e-4

    def __post_init__(self) -> None:
        self.best: float | None = None
        self.waited = 0

    def after_evaluation(self, run: LiveRun, metrics: dict[str, Any]) -> None:
        if self.metric not in metrics:
            raise UsageError(f"metric={self.metric} is none of {', '.join(metrics)}.")
        value, sign = metrics[self.metric], 1 if self.mode == "min" else -1
        if value is not None and self._improves(sign * value):  # None stands for NaN
            self.best, self.waited = sign * value, 0
        else:
            self.waited += 1
        if self.waited > self.patience:
            run.lr_scale *= self.factor
            self.waited = 0

    def _improves(self, value: float) -> bool:
        return self.best is None or value < self.best - self.threshold * abs(self.best)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]
