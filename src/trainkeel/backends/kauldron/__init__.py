"""Kauldron as a backend, and the safety layers as drop-ins for a plain Kauldron project."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainkeel.backends.kauldron.checkpointer import ChecksummedCheckpointer
    from trainkeel.backends.kauldron.evaluator import CheckpointedEvaluator
    from trainkeel.backends.kauldron.pipeline import SafePipeline
    from trainkeel.backends.kauldron.writer import SafeMetricWriter

__all__ = ["CheckpointedEvaluator", "ChecksummedCheckpointer", "SafeMetricWriter", "SafePipeline"]

_MODULES = dict(zip(__all__, ("evaluator", "checkpointer", "writer", "pipeline"), strict=True))


def __getattr__(name: str) -> Any:
    """On first use, because Kauldron brings TensorFlow, which takes seconds to import."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
