"""Learning rate schedules, written once for all backends."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

from pydantic import PositiveInt

__all__ = ["Constant", "Cosine", "Linear", "Schedule", "Wsd"]

# The names of jax.numpy, for Python numbers.
_PYTHON = SimpleNamespace(
    **vars(math), minimum=min, maximum=max, where=lambda c, a, b: a if c else b
)


@dataclass(frozen=True)
class Schedule:
    steps: int  # the length of the run
    warmup_steps: int = 0
    decays: ClassVar[bool] = True  # whether the length of the run shapes it

    def __call__(self, done: Any, xp: Any = _PYTHON) -> Any:
        """The factor on `optimizer.lr` after `done` steps. Under jit, `xp` is jax.numpy."""
        warm = xp.minimum((done + 1) / max(self.warmup_steps, 1), 1.0)
        progress = xp.maximum(done - self.warmup_steps, 0) / max(self.steps - self.warmup_steps, 1)
        return warm * self.shape(progress, xp)

    def shape(self, progress: Any, xp: Any) -> Any:
        """The factor as `progress` goes from 0, after the warm-up, to 1."""
        raise NotImplementedError


class Constant(Schedule):
    decays = False

    def shape(self, progress: Any, xp: Any) -> Any:
        return 1.0


class Cosine(Schedule):
    def shape(self, progress: Any, xp: Any) -> Any:
        return 0.5 * (1 + xp.cos(math.pi * progress))


class Linear(Schedule):
    def shape(self, progress: Any, xp: Any) -> Any:
        return xp.maximum(1 - progress, 0.0)


@dataclass(frozen=True)
class Wsd(Schedule):
    """Warm-up, stable, decay."""

    decay_steps: PositiveInt | None = None  # by default, the last 30% of the run

    def __call__(self, done: Any, xp: Any = _PYTHON) -> Any:
        decay_steps = self.decay_steps or math.ceil(self.steps * 3 / 10)
        left = xp.maximum(self.steps - done, 0)
        return super().__call__(done, xp) * xp.minimum(left / decay_steps, 1.0)

    def shape(self, progress: Any, xp: Any) -> Any:
        return 1.0
