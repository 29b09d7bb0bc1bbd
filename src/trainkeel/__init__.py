"""The machinery behind train.py. What a task needs is in `trainkeel.task` and `trainkeel.stats`."""

import importlib
from typing import TYPE_CHECKING, Any

from trainkeel.base.errors import RunError, UsageError

if TYPE_CHECKING:
    from trainkeel.api import Run, load, train

__all__ = ["Run", "RunError", "UsageError", "load", "train"]


def __getattr__(name: str) -> Any:
    """Imports Hydra and NumPy only for those who use the API."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("trainkeel.api"), name)
