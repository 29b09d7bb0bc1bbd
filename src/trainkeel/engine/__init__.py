"""Training and evaluating, for any backend: the loop, its moves, hooks and resuming."""

from trainkeel.engine.hooks import LiveRun

__all__ = ["LiveRun"]
