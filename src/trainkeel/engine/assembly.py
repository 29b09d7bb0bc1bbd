"""The steps from a config to a loop. None but `assemble` writes to the run folder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.cluster.collective import assert_same
from trainkeel.cluster.signals import Agreement
from trainkeel.config.build import build
from trainkeel.data.fingerprint import fingerprinted_files
from trainkeel.data.inspection import inspect_data
from trainkeel.data.record import data_record
from trainkeel.data.source import Data
from trainkeel.data.subset import FirstExamples
from trainkeel.engine.curves import Curves
from trainkeel.engine.evaluation import Evaluation
from trainkeel.engine.exporter import Exporter, NoExporter
from trainkeel.engine.hook_specs import Hook, build_hooks
from trainkeel.engine.hook_state import restore_hooks
from trainkeel.engine.hooks import Hooks
from trainkeel.engine.loop import Loop
from trainkeel.engine.parts import Parts
from trainkeel.engine.performance import Performance
from trainkeel.engine.records import Records
from trainkeel.engine.resume import Start, starting_state
from trainkeel.engine.saver import Saver
from trainkeel.engine.scorer import Scorer
from trainkeel.engine.stepper import Stepper
from trainkeel.loggers.console import ProgressBar
from trainkeel.remote.mirror import Mirror
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import RunFolder
from trainkeel.safety.allgather import StatsAllgather
from trainkeel.safety.metric_writer import PlainMetricWriter
from trainkeel.task import Setup, Task


@dataclass(frozen=True)
class Inputs:
    data: Data
    record: dict[str, Any]  # the contents of data.json
    setup: Setup
    microbatches: int
    folder: Path  # where the record's files are


@dataclass(frozen=True)
class Built:
    task: Task
    hooks: list[Hook]
    writer: PlainMetricWriter
    stats: StatsAllgather
    evaluation: Evaluation | None
    checkpoints: Checkpoints | None


def open_inputs(parts: Parts, microbatches: int) -> Inputs:
    session, config = parts.session, parts.config
    data = parts.data()
    if config.train.overfit:
        batch = FirstExamples(data.train, config.train.batch_size)
        data = replace(data, train=batch, eval=batch, evals={})
    spec = inspect_data(data)
    setup, record = parts.setup(spec, parts.steps(data), microbatches), data_record(data, spec)
    assert_same(session.peers, "the data", record)
    folder, record["files"] = fingerprinted_files()
    return Inputs(data, record, setup, microbatches, folder)


def build_parts(parts: Parts, inputs: Inputs, mirror: Mirror | None) -> Built:
    config, task = parts.config, parts.task(inputs.setup)
    hooks, writer = build_hooks(task, config), parts.writer()
    stats = build("stats", config.stats, peers=parts.peers)
    num_classes = inputs.record["spec"]["num_classes"]
    evaluation = parts.evaluation(inputs.data, num_classes) if config.evaluator.target else None
    checkpoints = parts.checkpoints(parts.session.path)
    if mirror and checkpoints:
        checkpoints = mirror.mirrored(checkpoints)
    return Built(task, hooks, writer, stats, evaluation, checkpoints)


def restore(parts: Parts, inputs: Inputs, built: Built, start: Start) -> Stepper:
    """Brings the data, the task's state and the hooks to the step that this attempt starts at."""
    progress, steps = start.progress, inputs.setup.schedule.steps
    assert_same(parts.peers, "the step to resume from", progress.step)
    if progress.step > steps:
        raise UsageError(
            f"This run is already at step {progress.step}, past the {steps} asked for."
        )
    feed = parts.feed(inputs.data, progress.position, inputs.microbatches)
    state = starting_state(parts, built.task, inputs.data, built.checkpoints, progress)
    if built.evaluation and parts.config.train.monitor != "eval/loss":
        built.evaluation.check_monitor(state)
    stepper = parts.stepper(inputs.setup, feed, progress, state)
    if built.checkpoints and progress.step:
        restore_hooks(built.hooks, stepper, built.checkpoints)
    return stepper


def assemble(
    parts: Parts,
    inputs: Inputs,
    built: Built,
    stepper: Stepper,
    records: Records | None,
    until: int,
) -> Loop:
    """Without `records`, the loop is one that goes back in time, and exports nothing."""
    session, config, progress = parts.session, parts.config, stepper.progress
    exports = Exporter if records else NoExporter
    records = records or Records(RunFolder(session.path), None, None)
    performance = Performance(stepper, built.stats, [built.task, inputs.data.train], config)
    bar = ProgressBar(progress.step, until, shown=session.peers.rank == 0)
    curves = Curves(stepper, built.writer, performance, records, bar, config.train.log_every)
    exporter = exports(stepper, built.checkpoints, records, session.path)
    exporter.recover_best()
    scorer = Scorer(stepper, built.evaluation, curves, records, exporter, config.train)
    hooks = Hooks(built.hooks, stepper, curves, scorer)
    agreement = Agreement(session.peers, session.stop)
    saver = Saver(
        stepper, hooks, built.checkpoints, built.writer.file, agreement, config.checkpointer
    )
    return parts.loop_class(progress, stepper, curves, saver, scorer, hooks)
