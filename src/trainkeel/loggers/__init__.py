"""Where metrics go besides metrics.jsonl. Subclass `Logger` for a tracker of your own."""

import json
from collections.abc import Iterator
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

    def earlier_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The rows of metrics.jsonl up to `step`, from which a logger can catch up.

        Training goes on meanwhile, so the evaluation of `step` may come both here and in a write.
        """
        path = self.folder / "metrics.jsonl"
        if not path.exists():
            return
        with path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                    step = row.pop("step")
                except (ValueError, KeyError):  # being written, or damaged
                    continue
                if step > self.step:
                    return
                yield step, {key: value for key, value in row.items() if value is not None}


class Logger:
    """Called on rank 0 only. Do slow imports and connections in `start`, not in `__init__`."""

    def start(self, run: RunInfo) -> None:
        """Called once, after metrics.jsonl has been cut back to where this attempt starts."""

    def write(self, step: int, values: dict[str, Any]) -> None:
        """Values are Python numbers, or Image, Histogram or Text holding host data."""
        raise NotImplementedError

    def close(self, status: str) -> None:
        """`status` is finished, preempted or failed."""
