"""The machinery behind train.py. What a task needs is in `trainkeel.task` and `trainkeel.stats`."""

from trainkeel.base.errors import UsageError

__all__ = ["UsageError"]
