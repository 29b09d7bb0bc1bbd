"""Evaluating during training, keeping track of the best step, and exporting weights."""

import logging
from dataclasses import dataclass
from typing import Any

from trainkeel.config.schema import Train
from trainkeel.engine.curves import Curves
from trainkeel.engine.evaluation import Evaluation, Scores
from trainkeel.engine.exporter import Exporter
from trainkeel.engine.records import Records
from trainkeel.engine.stepper import Stepper
from trainkeel.loggers.console import number
from trainkeel.safety.resumable_pass import one_evaluation
from trainkeel.task import State

log = logging.getLogger(__name__)


@dataclass
class Scorer:
    stepper: Stepper
    evaluation: Evaluation | None
    curves: Curves
    records: Records
    exporter: Exporter
    config: Train
    _evaluated_step: int | None = None

    def is_due(self, last: bool) -> bool:
        progress = self.stepper.progress
        if self.evaluation is None or self._evaluated_step == progress.step:
            return False
        return last or self.evaluation.is_due(progress)

    def out_of_patience(self) -> str | None:
        patience = self.config.patience
        if patience is not None and self.stepper.progress.evaluations_since_best >= patience:
            return f"{self.config.monitor} had stopped improving"
        return None

    def evaluate(self) -> dict[str, Any]:
        """Returns the metrics, keyed as in metrics.jsonl."""
        assert self.evaluation
        progress, state = self.stepper.progress, self.stepper.state
        scores = self.evaluation.run(state, progress.step)
        progress.metrics_step = progress.step
        if self.evaluation.note(scores, progress):
            self.export("best", state)
        self._report(scores)
        self.exporter.recover_best()  # in case the last attempt found this step the best
        self._evaluated_step = progress.step
        return scores.metrics

    def evaluate_other(self, name: str, state: State) -> dict[str, Any]:
        """Evaluates a hook's weights, which have no say in which step is the best."""
        if self.evaluation is None:
            return {}
        progress = self.stepper.progress
        with one_evaluation():
            scores = self.evaluation.run(state, progress.step, name)
        progress.metrics = progress.metrics | scores.metrics
        self._report(scores)
        return scores.metrics

    def evaluate_final_sets(self) -> None:
        """No checkpoint holds the result, so a run that is extended drops it and scores anew."""
        if not (self.evaluation and self.evaluation.final):
            return
        progress = self.stepper.progress
        step = progress.best_step or progress.step
        with self.exporter.state_at(step) as state, one_evaluation():
            if state is None:
                log.warning(f"The weights of step {step} are gone, so no final set is scored.")
                return
            scores = self.evaluation.final.run(state, step)
        progress.final = {"step": step, "metrics": scores.metrics}
        self.curves.write(scores.metrics | scores.summaries | {"final/step": step})
        self.records.note_progress(progress)

    def export(self, name: str, state: State) -> None:
        self.exporter.export(name, state, self.stepper.progress.step)

    def _report(self, scores: Scores) -> None:
        progress = self.stepper.progress
        self.curves.write(scores.metrics | scores.summaries)
        self.records.note_progress(progress)
        shown = {k: number(v) for k, v in scores.metrics.items() if not k.endswith("/examples")}
        log.info("  ".join([f"step {progress.step}", *map(" ".join, shown.items())]))
