"""A hook that lets frozen parameters train from some step on."""

from fnmatch import fnmatchcase

from pydantic import PositiveFloat, PositiveInt
from torch import nn

from trainkeel import UsageError
from trainkeel.engine import LiveRun


class Thaw:
    """It has no state, since a checkpoint holds both `requires_grad` and `run.lr_scale`."""

    def __init__(self, after: PositiveInt, lr_scale: PositiveFloat = 1.0, match: str = "*") -> None:
        self.every, self.lr_scale, self.match = after, lr_scale, match

    def on_start(self, run: LiveRun) -> None:
        if run.step == 0 and not self._frozen(run):
            raise UsageError(
                f"No frozen parameter matches {self.match!r}, so there is nothing to thaw. "
                "Freeze some with optimizer.groups, or leave this hook out."
            )

    def after_step(self, run: LiveRun) -> None:
        """Later calls find nothing frozen, so the rate is lowered once."""
        if frozen := self._frozen(run):
            for parameter in frozen:
                parameter.requires_grad_(True)
            run.lr_scale *= self.lr_scale

    def _frozen(self, run: LiveRun) -> list[nn.Parameter]:
        return [
            parameter
            for name, parameter in run.state["model"].named_parameters()
            if fnmatchcase(name, self.match) and not parameter.requires_grad
        ]
