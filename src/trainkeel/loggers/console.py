"""What a person watches: a progress bar on a terminal, plain lines elsewhere, and tables."""

import logging
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 5.0


class ProgressBar:
    def __init__(self, step: int, steps: int, shown: bool) -> None:
        self._steps, self._shown = steps, shown
        self._printed = float("-inf")
        self._bar = None
        if shown and sys.stdout.isatty():
            self._bar = tqdm(
                initial=step, total=steps, unit="step", file=sys.stdout, dynamic_ncols=True
            )

    def advance(self, steps: int = 1) -> None:
        if self._bar is not None:
            self._bar.update(steps)

    def show(self, step: int, row: Mapping[str, Any]) -> None:
        loss, speed = number(row.get("train/loss")), row["perf/steps_per_second"]
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {loss}", refresh=False)
        elif self._shown and time.monotonic() - self._printed > SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            left = tqdm.format_interval((self._steps - step) / speed)
            log.info(f"step {step}/{self._steps}  loss {loss}  {speed:.1f} steps/s  {left} left")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def number(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else "-" if value is None else str(value)


def table(rows: Mapping[str, Any]) -> str:
    return aligned([("", key, number(value)) for key, value in rows.items()])


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """Rows of cells as text, in columns."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
