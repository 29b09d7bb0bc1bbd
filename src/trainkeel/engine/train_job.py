"""train.py: claims the run folder, checks everything, runs the loop and closes the run.

Before `_begin`, a job only locks the folder and fetches a remote's copy into it, so a refusal
leaves the run as it was.
"""

import logging
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from trainkeel.base.errors import RunError, UsageError
from trainkeel.cluster.collective import assert_same, rank_zero_call
from trainkeel.cluster.signals import Agreement
from trainkeel.config.build import build
from trainkeel.data.fingerprint import fingerprinted_files
from trainkeel.data.inspection import inspect_data
from trainkeel.data.record import data_record
from trainkeel.data.source import Data
from trainkeel.data.subset import FirstExamples
from trainkeel.engine.curves import Curves
from trainkeel.engine.evaluation import Evaluation
from trainkeel.engine.exporter import Exporter
from trainkeel.engine.hook_specs import Hook, build_hooks
from trainkeel.engine.hook_state import restore_hooks
from trainkeel.engine.hooks import Hooks
from trainkeel.engine.loop import Loop
from trainkeel.engine.parts import Parts
from trainkeel.engine.performance import Performance
from trainkeel.engine.records import Records, summary
from trainkeel.engine.resume import Start, find_start, starting_state
from trainkeel.engine.saver import Saver
from trainkeel.engine.scorer import Scorer
from trainkeel.engine.session import Session
from trainkeel.engine.stepper import Stepper
from trainkeel.loggers import RunInfo
from trainkeel.loggers.console import ProgressBar
from trainkeel.remote.mirror import Mirror
from trainkeel.run.attempts import Attempt
from trainkeel.run.changes import check_changes
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import RunFolder, setup_to_continue
from trainkeel.safety.allgather import StatsAllgather
from trainkeel.safety.metric_writer import PlainMetricWriter
from trainkeel.task import Setup, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    folder: RunFolder
    mirror: Mirror | None
    result: dict[str, Any]  # result.json as the last attempt left it; empty for a new run


@dataclass(frozen=True)
class Inputs:
    data: Data
    record: dict[str, Any]  # the contents of data.json
    setup: Setup
    microbatches: int
    changes: list[str]  # since the last attempt, all of them allowed


@dataclass(frozen=True)
class Built:
    task: Task
    hooks: list[Hook]
    writer: PlainMetricWriter
    stats: StatsAllgather
    evaluation: Evaluation | None
    checkpoints: Checkpoints | None


def train(session: Session, parts: Parts | None = None) -> str:
    """Returns "finished" or "preempted"."""
    parts = parts or Parts(session)
    claim = _claim(session)
    inputs = _check_inputs(parts, claim.result)
    if _has_finished(claim.result, inputs):
        log.info(f"{session.path} has already finished, at step {claim.result['step']}.")
        log.info(summary(claim.result))
        for change in inputs.changes if session.peers.rank == 0 else ():
            log.warning(f"Its results are from before this change: {change}")
        return "finished"
    built = _build(parts, inputs, claim.mirror)
    start = find_start(built.checkpoints, claim.result, evaluates=built.evaluation is not None)
    stepper = _restore(parts, inputs, built, start)
    records = _begin(session, claim, inputs, built, start)
    _open_outputs(session, claim, inputs, built.writer, stepper)
    if parts.groups and parts.groups.named:
        log.info(parts.groups.describe())
    loop = _assemble(parts, inputs, built, stepper, records)
    session.on_failure.callback(_salvage, loop)

    profile = session.config.train.profile
    with session.runtime.profiling(session.path / "profile") if profile else nullcontext():
        status = loop.train()
    _close(session, loop, records, status)
    return status


def _claim(session: Session) -> Claim:
    folder, run = RunFolder(session.path), session.config.run
    session.on_failure.callback(folder.abandon)
    result = rank_zero_call(session.peers, "opening the run folder", folder.claim)
    if not run.remote:
        return Claim(folder, None, result)
    mirror = Mirror(run.remote, run.remote_timeout, session.path, session.peers, session.activity)
    return Claim(folder, mirror, mirror.pull(folder))


def _check_inputs(parts: Parts, result: dict[str, Any]) -> Inputs:
    """Opens the data, and compares it and the config with those that the run had before."""
    session, config = parts.session, parts.config
    microbatches = config.train.microbatches
    if microbatches == "auto":
        microbatches = session.job.microbatches or result.get("microbatches", 1)
    data = parts.data()
    if config.train.overfit:
        batch = FirstExamples(data.train, config.train.batch_size)
        data = replace(data, train=batch, eval=batch, evals={})
    spec = inspect_data(data)
    setup, record = parts.setup(spec, parts.steps(data), microbatches), data_record(data, spec)
    assert_same(session.peers, "the data", record)
    folder, record["files"] = fingerprinted_files()

    def compare() -> list[str]:
        now = session.job.config, record
        before = setup_to_continue(session.path, result) or now
        return check_changes(before, now, config.run.allow_changes, setup.schedule.decays, folder)

    changes = rank_zero_call(session.peers, "comparing the config with the run's", compare)
    return Inputs(data, record, setup, microbatches, changes)


def _has_finished(result: dict[str, Any], inputs: Inputs) -> bool:
    """A run that stopped early goes on if what stopped it has been changed."""
    if result.get("status") != "finished":
        return False
    steps = inputs.setup.schedule.steps
    may_go_on = any(change.startswith(("train.patience", "hooks")) for change in inputs.changes)
    return result["step"] == steps or (result.get("planned_steps") == steps and not may_go_on)


def _build(parts: Parts, inputs: Inputs, mirror: Mirror | None) -> Built:
    config, task = parts.config, parts.task(inputs.setup)
    hooks, writer = build_hooks(task, config), parts.writer()
    stats = build("stats", config.stats, peers=parts.peers)
    num_classes = inputs.record["spec"]["num_classes"]
    evaluation = parts.evaluation(inputs.data, num_classes) if config.evaluator.target else None
    checkpoints = parts.checkpoints(parts.session.path)
    if mirror and checkpoints:
        checkpoints = mirror.mirrored(checkpoints)
    return Built(task, hooks, writer, stats, evaluation, checkpoints)


def _restore(parts: Parts, inputs: Inputs, built: Built, start: Start) -> Stepper:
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


def _begin(session: Session, claim: Claim, inputs: Inputs, built: Built, start: Start) -> Records:
    """Records this attempt in the run folder."""
    attempt = None
    if session.peers.rank == 0:
        claim.folder.begin(_saved_config(session), inputs.record, microbatches=inputs.microbatches)
        attempt = Attempt(session.path, session.job, session.activity, session.peers.size)
    session.peers.barrier("beginning the run")
    if claim.mirror:
        claim.mirror.fetch_log()
    session.began(None if getattr(built.task, "coupled_rows", False) else inputs.microbatches)
    records = Records(claim.folder, attempt, claim.mirror)
    session.on_failure.callback(records.note_failure)
    if start.problem:
        raise RunError(start.problem)
    if checkpoints := built.checkpoints:
        checkpoints.set_aside(start.damaged)
        checkpoints.on_commit = records.note_checkpoint
        session.activity.is_writing = lambda: checkpoints.writing
    session.activity.step = start.progress.step
    records.note_start(start.progress, inputs.setup.schedule.steps)
    return records


def _open_outputs(
    session: Session, claim: Claim, inputs: Inputs, writer: PlainMetricWriter, stepper: Stepper
) -> None:
    """Starts the uploads and the loggers, and says on the console what is about to run."""
    progress, runtime, size = stepper.progress, session.runtime, session.peers.size
    if writer.file:
        writer.file.rewind(progress.step, progress.logged_bytes)
    if claim.mirror:
        claim.mirror.start(claim.folder.result.get("attempt_id", ""), progress.best_step)
    run_id, config = claim.folder.result.get("id", ""), _saved_config(session)
    writer.start(RunInfo(session.path, run_id, progress.step, config, session.job.sweep))
    count = writer.write_overview(progress.step, runtime.parameters(stepper.state))

    where = f"{runtime.devices * size} x {runtime.device_kind}"
    where += f" in {size} processes" if size > 1 else ""
    log.info(f"Run folder: {session.path}\n{count:,} parameters, on {where}")
    for change in inputs.changes:
        log.info(f"Allowed change: {change}")
    if progress.step:
        log.info(f"Resuming from step {progress.step}.")
    elif claim.result and session.peers.rank == 0:
        log.warning("No checkpoint was ever committed, so the run starts again from step 0.")


def _assemble(
    parts: Parts, inputs: Inputs, built: Built, stepper: Stepper, records: Records
) -> Loop:
    session, config, progress = parts.session, parts.config, stepper.progress
    performance = Performance(stepper, built.stats, [built.task, inputs.data.train], config)
    bar = ProgressBar(progress.step, stepper.last_step, shown=session.peers.rank == 0)
    curves = Curves(stepper, built.writer, performance, records, bar, config.train.log_every)
    exporter = Exporter(stepper, built.checkpoints, records, session.path)
    exporter.recover_best()
    scorer = Scorer(stepper, built.evaluation, curves, records, exporter, config.train)
    hooks = Hooks(built.hooks, stepper, curves, scorer)
    agreement = Agreement(session.peers, session.stop)
    saver = Saver(
        stepper, hooks, built.checkpoints, built.writer.file, agreement, config.checkpointer
    )
    return parts.loop_class(progress, stepper, curves, saver, scorer, hooks)


def _close(session: Session, loop: Loop, records: Records, status: str) -> None:
    progress, checkpoints = loop.progress, loop.saver.checkpoints
    session.activity.enter("save")
    if checkpoints:
        checkpoints.wait()
    loop.curves.bar.close()
    records.close(progress, status)
    session.activity.enter("log", session.activity.long_grace)
    loop.curves.writer.close(status)
    if status == "preempted":
        saved = "with a checkpoint" if checkpoints and progress.step else "with nothing saved"
        log.info(f"Stopped at step {progress.step}, {saved}.")
        return
    reason = loop.early_stop() if progress.step < loop.stepper.last_step else None
    because = f", as {reason}" if reason else ""
    log.info(f"Finished at step {progress.step}{because}.\n{summary(vars(progress))}".rstrip())
    log.info(f"Run folder: {session.path}")


def _salvage(loop: Loop) -> None:
    """After a failure. A save that is under way holds good state, so it gets a moment to commit."""
    loop.curves.bar.close()
    if checkpoints := loop.saver.checkpoints:
        with suppress(Exception):
            checkpoints.wait(timeout=30.0 if checkpoints.peers.size == 1 else 1.0)
    loop.curves.writer.close("failed")


def _saved_config(session: Session) -> dict[str, Any]:
    config = session.job.config
    return config | {"run": config["run"] | {"dir": str(session.path)}}
