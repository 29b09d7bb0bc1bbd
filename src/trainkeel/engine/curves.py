"""Logging: the rows of metrics.jsonl, and the progress bar."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainkeel.base.errors import RunError
from trainkeel.engine.performance import Performance
from trainkeel.engine.records import Records
from trainkeel.engine.stepper import Stepper
from trainkeel.loggers.console import ProgressBar
from trainkeel.safety.metric_writer import PlainMetricWriter

log = logging.getLogger(__name__)


@dataclass
class Curves:
    stepper: Stepper
    writer: PlainMetricWriter
    performance: Performance
    records: Records
    bar: ProgressBar
    every: int
    _warned: set[str] = field(default_factory=set)

    def is_due(self) -> bool:
        return self.stepper.progress.step % self.every == 0

    def log_window(self) -> None:
        """Logs the training stats of the steps since the last such row."""
        progress = self.stepper.progress
        if progress.logged_step == progress.step:
            return
        row = {f"train/{name}": value for name, value in self.stepper.close_window().items()}
        self.stepper.activity.enter("log")
        row |= self.performance.row(progress.step)
        self.write(row)
        progress.logged_step = progress.step
        self.bar.show(progress.step, row)
        self.records.note_time()

    def write(self, values: Mapping[str, Any], from_hook: bool = False) -> None:
        """Logs them at the current step. A key keeps the first value that it got at a step."""
        progress = self.stepper.progress
        taken = {key for key, step in progress.logged_keys.items() if step == progress.step}
        for key in taken & values.keys():
            if not from_hook:
                raise RunError(f"a hook has logged {key}, which the run logs itself. Rename it.")
            if key not in self._warned:
                self._warned.add(key)
                log.warning(f"{key} was logged twice at step {progress.step}. The first is kept.")
        self.writer.write(progress.step, {k: v for k, v in values.items() if k not in taken})
        progress.logged_keys = dict.fromkeys([*sorted(taken), *values], progress.step)
