"""Where metrics go besides metrics.jsonl. Subclass `Logger` for a tracker of your own."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

__all__ = ["Logger", "RunInfo"]


@dataclass(frozen=True)
class RunInfo:
    folder: Path
    id: str  # the same in every attempt
    step: int = 0  # where this attempt starts; later steps may have been logged before
    config: dict[str, Any] = field(default_factory=dict)
    sweep: str | None = None  # the folder of the sweep that the run belongs to


class Logger:
    """Called on rank 0 only. Do slow imports and connections in `start`, not in `__init__`."""

    def start(self, run: RunInfo) -> None:
        """Called once, after metrics.jsonl has been cut back to where this attempt starts."""

    def write(self, step: int, values: dict[str, Any]) -> None:
        """Values are Python numbers, or Image, Histogram or Text holding host data."""
        raise NotImplementedError

    def close(self, status: str) -> None:
        """`status` is finished, preempted or failed."""
