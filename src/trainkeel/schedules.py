"""Learning rate schedules, written once for all backends."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

__all__ = ["Constant", "Cosine", "Schedule"]


@dataclass(frozen=True)
class Schedule:
    steps: int  # the length of the run
    warmup_steps: int = 0
    decays: ClassVar[bool] = True  # whether the length of the run shapes it

    def __call__(self, done: Any, xp: Any = np) -> Any:
        """The factor on `optimizer.lr` after `done` updates. `xp` is numpy or jax.numpy."""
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
        return 0.5 * (1 + xp.cos(np.pi * progress))
