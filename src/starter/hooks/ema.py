"""An exponential moving average of the weights, which is evaluated and exported beside them."""

from typing import Annotated, Any

from pydantic import Field

from trainkeel.engine import LiveRun


class Ema:
    changes_training = False  # so evaluator.every may change on resume

    def __init__(self, decay: Annotated[float, Field(ge=0, lt=1)], every: int = 1) -> None:
        self.every, self.keep = every, decay**every
        self.average: dict[str, Any] = {}

    def after_step(self, run: LiveRun) -> None:
        for name, array in run.weights.items():
            if "float" in str(array.dtype):  # a counter, such as batch norm's, isn't averaged
                if array.dtype.itemsize < 4:  # in bf16, the average's small steps would round away
                    array = array.float() if hasattr(array, "float") else array.astype("float32")
                before = self.average.get(name, array)
                self.average[name] = self.keep * before + (1 - self.keep) * array

    def after_evaluation(self, run: LiveRun, metrics: dict[str, Any]) -> None:
        if self.average:  # it is empty until step `every`
            run.evaluate("ema", self.average)

    def on_finish(self, run: LiveRun) -> None:
        if self.average:
            run.export("ema", self.average)

    def state_dict(self) -> dict[str, Any]:
        return self.average

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = state
