"""The moves that the loop makes: step, log, save, evaluate and export."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from trainkeel.base import faults, trace
from trainkeel.base.errors import RunError
from trainkeel.cluster import merging
from trainkeel.cluster.signals import Agreement, Decision
from trainkeel.config.schema import Config
from trainkeel.data.batches import Item
from trainkeel.data.feed import TrainFeed
from trainkeel.data.source import Data
from trainkeel.engine.evaluation import Evaluation, non_finite_losses
from trainkeel.engine.performance import Performance
from trainkeel.engine.progress import Progress
from trainkeel.engine.records import Records
from trainkeel.engine.session import Session
from trainkeel.loggers.console import ProgressBar, number
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.weights import export_weights
from trainkeel.safety.metric_writer import PlainMetricWriter
from trainkeel.schedules import Schedule
from trainkeel.stats import Stats, Summary
from trainkeel.task import State, Task

log = logging.getLogger(__name__)

MOST_STEPS_UNREAD = 100  # bounds memory, and how late a non-finite loss is noticed


def due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


@dataclass
class Training:
    session: Session
    config: Config
    data: Data
    feed: TrainFeed
    task: Task
    schedule: Schedule
    state: State
    progress: Progress
    checkpoints: Checkpoints | None
    evaluation: Evaluation | None
    writer: PlainMetricWriter
    records: Records
    evaluated_step: int | None = None
    _unread: list[Stats] = field(default_factory=list)  # of the latest steps, still on the device
    _summaries: dict[str, Summary] = field(default_factory=dict)

    def __post_init__(self) -> None:
        session = self.session
        self.runtime, self.peers, self.activity = session.runtime, session.peers, session.activity
        self.steps, self.evaluates = self.schedule.steps, self.evaluation is not None
        self.bar = ProgressBar(self.progress.step, self.steps, shown=self.peers.rank == 0)
        self._readiness = session.build_readiness()
        self._performance = Performance(session, self._readiness, [self.task, self.data.train])
        self._agreement = Agreement(self.peers, session.stop)
        self._first_step = self.progress.step + 1
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        trace.begin(self.progress.step, self.state, self.task, self.runtime.device_kind)

    @property
    def out_of_patience(self) -> bool:
        patience = self.config.train.patience
        return patience is not None and self.progress.evaluations_since_best >= patience

    def evaluation_due(self, step: int) -> bool:
        return due(step, self.config.evaluator.every)

    def batches(self) -> Iterator[Item]:
        if self.out_of_patience:
            return
        steps = range(self._first_step, self.steps + 1)
        with closing(self._readiness.watch(self.feed.items(steps), steps.start)) as ready:
            self.activity.enter("read", self._readiness.timeout)
            for item in ready:
                yield item
                self.activity.enter("read", self._readiness.timeout)

    def train_step(self, item: Item, update: Callable | None = None) -> None:
        """A backend with a loop of its own gives `update`, in place of `Runtime.train_step`."""
        update = update or self.runtime.train_step
        self.activity.step = step = self.progress.step + 1
        if step == self._first_step:
            self.activity.enter("compile", self.activity.long_grace)
        else:
            self.activity.enter("step")
        faults.trip("step", step)
        self.state, stats = update(self.state, item.batch, step)
        self.note_step(stats, item.position)
        if trace.is_on():
            self._read_stats()
            trace.record(step, self.state, self.task, item.batch)

    def note_step(self, stats: Stats, position: Any) -> None:
        self.progress.step += 1
        self.feed.position = position
        self._unread.append(stats)
        if len(self._unread) >= MOST_STEPS_UNREAD:
            self._read_stats()
        self.bar.advance()

    def confer(self) -> Decision:
        if self.checkpoints:
            self.checkpoints.check()
        seconds = self.config.checkpointer.every_seconds
        return self._agreement.poll(time.monotonic() - self._saved_at > (seconds or float("inf")))

    def log(self) -> None:
        progress, step = self.progress, self.progress.step
        if progress.logged_step == step:
            return
        self._read_stats()
        self.activity.enter("log")
        row = {f"train/{name}": value for name, value in self._window_values().items()}
        row |= self._performance.row(step)
        self.writer.write(step, row)
        progress.window, progress.logged_step, self._summaries = {}, step, {}
        self.bar.show(step, row)
        self.records.note_time()

    def save(self) -> None:
        progress, step = self.progress, self.progress.step
        if self._saved_step == step:
            return
        self._read_stats()
        self.activity.enter("save")
        if names := self.runtime.non_finite(self.state):
            raise RunError(f"{names[0]} is not finite at step {step}, so the state wasn't saved")
        if self.checkpoints:
            if file := self.writer.file:
                file.sync()
                progress.logged_bytes = file.size()
            progress.position = self.feed.position_to_save()
            self.checkpoints.save(step, self.state, progress.pack(), progress.best_step)
        self._saved_step, self._saved_at = step, time.monotonic()

    def evaluate(self) -> None:
        assert self.evaluation
        progress, step = self.progress, self.progress.step
        metrics, better = self.evaluation.run(self.state, step)
        self.writer.write(step, metrics)
        self._note_evaluation(metrics, better)
        self.records.note_progress(progress)
        self.evaluated_step = step
        shown = (f"{k} {number(v)}" for k, v in metrics.items() if not k.endswith("/examples"))
        log.info(f"step {step}  {'  '.join(shown)}")

    def export(self, name: str) -> None:
        self.activity.enter("save")
        path = self.session.path / name if self.peers.rank == 0 else None
        export_weights(self.runtime.weights(self.state), path, self.runtime.safetensors_tag)

    def _note_evaluation(self, metrics: dict[str, Any], better: dict[str, str | None]) -> None:
        assert self.evaluation
        mode = self.evaluation.monitor_mode(better)
        if self.progress.note_evaluation(metrics, self.config.train.monitor, mode):
            self.export("best.safetensors")

    def _add_to_window(self, stats: Stats) -> None:
        self.progress.window = merging.merge(self.progress.window, stats)

    def _window_values(self) -> dict[str, Any]:
        lr = self.config.optimizer.lr * float(self.schedule(self.progress.step - 1))
        return merging.report(self.progress.window) | self._summaries | {"lr": lr}

    def _read_stats(self) -> None:
        """Waits for every step made so far. Between calls, the host runs a few steps ahead."""
        if not self._unread:
            return
        self.activity.enter("step", self.activity.grace)
        self.state = self.runtime.settle(self.state)
        first = self.progress.step - len(self._unread) + 1
        for step, stats in enumerate(merging.gather(self._unread, self.peers), first):
            if bad := non_finite_losses(stats):
                self.activity.step = step
                raise RunError(
                    f"the {bad[0]} is not finite at step {step}. Try a lower optimizer.lr or "
                    "train.clip_norm=1, or find the cause with debug=nans."
                )
            self._add_to_window(stats)
        for name, value in self._unread[-1].items():
            if isinstance(last := value[-1] if isinstance(value, list) else value, Summary):
                self._summaries[name] = last
        self._unread.clear()
