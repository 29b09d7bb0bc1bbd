"""What a person watches: a progress bar on a terminal, plain lines elsewhere, and tables."""

import logging
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from trainkeel.base.undo import after_job
from trainkeel.cluster.activity import at_a_prompt

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 5.0


class _Bar(tqdm):
    monitor_interval = 0  # its thread would outlive the job

    def display(self, *args: Any, **kwargs: Any) -> Any:
        """Steps may go on while a source's thread is at a breakpoint."""
        return None if at_a_prompt() else super().display(*args, **kwargs)


class ProgressBar:
    def __init__(self, step: int, steps: int, shown: bool) -> None:
        self._steps, self._shown = steps, shown
        self._printed = float("-inf")
        self._bar = None
        in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        if shown and (in_notebook or sys.stdout.isatty()):
            # A notebook redraws a line of text with no widget, but each redraw is a message.
            look = {"ncols": 100, "mininterval": 0.5} if in_notebook else {"dynamic_ncols": True}
            self._bar = _Bar(
                initial=step, total=steps, unit="step", file=sys.stdout, miniters=1, **look
            )
            after_job(self.close)
            if sys.breakpointhook is sys.__breakpointhook__ and not os.getenv("PYTHONBREAKPOINT"):
                sys.breakpointhook = self._break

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
        if sys.breakpointhook == self._break:
            sys.breakpointhook = sys.__breakpointhook__

    def _break(self, **options: Any) -> None:
        """Stands for `breakpoint()`, and first takes the bar off the prompt's line."""
        import pdb

        assert self._bar is not None
        self._bar.clear()
        pdb.Pdb().set_trace(sys._getframe(1))


def number(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else "-" if value is None else str(value)


def table(rows: Mapping[str, Any]) -> str:
    return aligned([("", key, number(value)) for key, value in rows.items()])


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """Rows of cells as text, in columns."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
