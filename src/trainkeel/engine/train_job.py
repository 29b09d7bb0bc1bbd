"""train.py: checks everything, takes the run folder, runs the loop and closes the run."""

import logging
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from trainkeel.base.errors import RunError, UsageError
from trainkeel.cluster.collective import assert_same, rank_zero_call
from trainkeel.config.build import build, factory
from trainkeel.data.reading import inspect_data
from trainkeel.data.source import Data
from trainkeel.data.subset import FirstExamples
from trainkeel.engine import loop
from trainkeel.engine.evaluation import Evaluation
from trainkeel.engine.records import Records
from trainkeel.engine.resume import find_start, starting_state
from trainkeel.engine.session import Session, data_record
from trainkeel.engine.training import Training
from trainkeel.loggers import RunInfo
from trainkeel.loggers.console import table
from trainkeel.remote.mirror import Mirror
from trainkeel.run.attempts import Attempt
from trainkeel.run.changes import check_changes
from trainkeel.run.folder import RunFolder, read_setup

log = logging.getLogger(__name__)


def train(session: Session) -> str:
    run = prepare(session)
    if run is None:
        return "finished"
    trace = session.path / "profile"
    with session.runtime.profiling(trace) if session.config.train.profile else nullcontext():
        status = loop.train(run)
    close(run, status)
    return status


def prepare(
    session: Session, training: type[Training] = Training, evaluating: type[Evaluation] = Evaluation
) -> Training | None:
    """None for a run that has already finished. Nothing is written until all checks have passed."""
    config, peers = session.config, session.peers
    folder = RunFolder(session.path)
    session.on_failure.callback(folder.abandon)
    result = rank_zero_call(peers, "opening the run folder", folder.claim)
    mirror = _mirror(session)
    result = mirror.pull(folder) if mirror else result
    session.microbatches = _microbatches(session, result)

    data = _training_data(session)
    setup = session.build_setup(spec := inspect_data(data), session.steps_for(data))
    record, steps = data_record(data, spec), setup.schedule.steps
    assert_same(peers, "the data", record)
    changes = _accepted_changes(session, record, setup.schedule.decays)
    if _nothing_to_do(session, result, steps, changes):
        log.info(f"{session.path} has already finished, at step {result['step']}.")
        log.info(table(result["metrics"]))
        return None

    task = build("task", config.task, setup=setup)
    loggers = [build(f"logger.{name}", node) for name, node in config.logger.items()]
    for key in ("metric_writer", "stats", "data_readiness"):
        factory(key, getattr(config, key))  # built later, but their arguments are checked now
    evaluation = evaluating(session, data, spec.num_classes) if config.evaluator.target else None
    checkpoints = session.build_checkpoints(session.path)
    checkpoints = mirror.mirrored(checkpoints) if mirror and checkpoints else checkpoints
    start = find_start(checkpoints, result)
    progress = start.progress
    progress.evaluation_owed &= evaluation is not None
    assert_same(peers, "the step to resume from", progress.step)
    if progress.step > steps:
        raise UsageError(
            f"This run is already at step {progress.step}, past the {steps} asked for."
        )
    feed = session.build_feed(data, progress.position)
    state = starting_state(session, task, data, checkpoints, progress)
    if evaluation and config.train.monitor != "eval/loss":
        evaluation.check_monitor(state)

    records = _begin(session, folder, record, mirror)
    session.on_failure.callback(records.note_time, status="failed")
    if start.problem:
        raise RunError(start.problem)
    if checkpoints:
        checkpoints.set_aside(start.damaged)
        checkpoints.on_commit = records.note_checkpoint
        session.activity.is_writing = lambda: checkpoints.writing
    session.activity.step = progress.step
    records.note_start(progress, steps)

    path = session.path / "metrics.jsonl"
    writer = build("metric_writer", config.metric_writer, peers=peers, loggers=loggers, path=path)
    if writer.file:
        writer.file.rewind(progress.step, progress.logged_bytes)
    if mirror:
        mirror.start(progress.best_step)
    run_id, sweep = folder.result.get("id", ""), session.job.sweep
    writer.start(RunInfo(session.path, run_id, progress.step, _saved(session), sweep))
    count = writer.write_overview(progress.step, session.runtime.parameters(state))
    _announce(session, count, progress.step, changes, attempted=bool(result))
    run = training(
        session, config, data, feed, task, setup.schedule, state, progress, checkpoints,
        evaluation, writer, records,
    )  # fmt: skip
    session.on_failure.callback(_salvage, run)
    return run


def close(run: Training, status: str) -> None:
    run.activity.enter("save")
    if run.checkpoints:
        run.checkpoints.wait()
    run.bar.close()
    run.records.close(run.progress, status)
    run.activity.enter("log", run.activity.long_grace)
    run.writer.close(status)
    step, best = run.progress.step, run.progress.best
    if status == "preempted":
        saved = "with a checkpoint" if run.checkpoints and step else "with nothing saved"
        log.info(f"Stopped at step {step}, {saved}.")
        return
    early = f", as {run.config.train.monitor} had stopped improving" if step < run.steps else ""
    rows = run.progress.metrics | ({"best step": best["step"]} if best else {})
    log.info(f"Finished at step {step}{early * run.out_of_patience}.\n{table(rows)}".rstrip())
    log.info(f"Run folder: {run.session.path}")


def _salvage(run: Training) -> None:
    """A save that is under way holds good state, so it gets a moment to commit."""
    run.bar.close()
    if run.checkpoints:
        with suppress(Exception):
            run.checkpoints.wait(timeout=30.0 if run.peers.size == 1 else 1.0)
    run.writer.close("failed")


def _microbatches(session: Session, result: dict[str, Any]) -> int:
    wanted = session.config.train.microbatches
    if isinstance(wanted, int):
        return wanted
    return session.job.microbatches or result.get("microbatches", 1)


def _training_data(session: Session) -> Data:
    data = session.build_data()
    if session.config.train.overfit:
        batch = FirstExamples(data.train, session.config.train.batch_size)
        return replace(data, train=batch, eval=batch, evals={})
    return data


def _accepted_changes(session: Session, record: dict[str, Any], decays: bool) -> list[str]:
    def check() -> list[str]:
        now, allowed = (session.job.config, record), session.config.run.allow_changes
        return check_changes(read_setup(session.path) or now, now, allowed, decays)

    return rank_zero_call(session.peers, "comparing the config with the run's", check)


def _nothing_to_do(session: Session, result: dict, steps: int, changes: list[str]) -> bool:
    if result.get("status") != "finished":
        return False
    more_patience = any(change.startswith("train.patience") for change in changes)
    return result["step"] == steps or (result.get("planned_steps") == steps and not more_patience)


def _saved(session: Session) -> dict[str, Any]:
    config = session.job.config
    return config | {"run": config["run"] | {"dir": str(session.path)}}


def _mirror(session: Session) -> Mirror | None:
    return Mirror(session, url) if (url := session.config.run.remote) else None


def _begin(session: Session, folder: RunFolder, record: dict, mirror: Mirror | None) -> Records:
    attempt = None
    if session.peers.rank == 0:
        folder.begin(_saved(session), record, microbatches=session.microbatches)
        attempt = Attempt(session.path, session.job, session.activity, session.peers.size)
    session.peers.barrier("beginning the run")
    if mirror:
        mirror.fetch_log()
    session.began()
    return Records(folder, attempt, mirror)


def _announce(session: Session, count: int, step: int, changes: list[str], attempted: bool) -> None:
    runtime, size = session.runtime, session.peers.size
    where = f"{runtime.devices * size} x {runtime.device_kind}"
    where += f" in {size} processes" if size > 1 else ""
    log.info(f"Run folder: {session.path}\n{count:,} parameters, on {where}")
    for change in changes:
        log.info(f"Allowed change: {change}")
    if step:
        log.info(f"Resuming from step {step}.")
    elif attempted and session.peers.rank == 0:
        log.warning("No checkpoint was ever committed, so the run starts again from step 0.")
