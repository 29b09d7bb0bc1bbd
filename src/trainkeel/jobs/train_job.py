"""train.py: claims the run folder, checks everything, runs the loop and closes the run.

Before `_begin`, a job only locks the folder and fetches a remote's copy into it, so a refusal
leaves the run as it was. What a new branch has been given by then is removed again. A resume
begins only once its first step has matched the witness.
"""

import copy
import json
import logging
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from trainkeel.base.errors import NotFinite, RunError, Stopped
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.data.record import sample_contents
from trainkeel.engine.parts import Inputs, Parts
from trainkeel.engine.progress import Progress
from trainkeel.engine.records import Records, summary
from trainkeel.engine.resume import Start, find_start
from trainkeel.engine.session import Session
from trainkeel.engine.trainer import Trainer
from trainkeel.loggers import RunInfo
from trainkeel.remote.mirror import Mirror
from trainkeel.rewind.branch import branch
from trainkeel.rewind.diagnosis import raise_with_cause
from trainkeel.run.attempts import Attempt
from trainkeel.run.changes import (
    changes_scores,
    check_changes,
    check_skips,
    checkpoints_to_keep,
    keys_left_out,
)
from trainkeel.run.folder import RunFolder, setup_to_continue

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    folder: RunFolder
    mirror: Mirror | None
    result: dict[str, Any]  # result.json as the last attempt left it; empty for a new run
    may_differ: list[str] | None = None  # in a new branch, the keys that needn't be its parent's


def train(session: Session, parts: Parts | None = None) -> str:
    """Returns "finished" or "preempted"."""
    parts = parts or Parts(session)
    try:
        claim = _claim(session)
    except Stopped:  # on the way to a branch's first step
        session.on_failure.close()
        return "preempted"
    inputs, changes, other_scores = _check_inputs(parts, claim)
    if _has_finished(parts, claim.result, parts.steps(inputs.data, Progress()), changes):
        return "finished"
    checkpoints = parts.checkpoints(session.path)
    if claim.mirror and checkpoints:
        checkpoints = claim.mirror.mirrored(checkpoints)
    start = find_start(checkpoints, claim.result, bool(session.config.evaluator.target))
    # The number of steps in train.epochs depends on the batch sizes that the run has had.
    if _has_finished(parts, claim.result, parts.steps(inputs.data, start.progress), changes):
        return "finished"
    step = start.progress.step
    start.best_since = step if other_scores else min(step, claim.result.get("best_since", 0))
    start.progress.forget_best_before(start.best_since)
    trainer = parts.trainer(inputs, checkpoints, copy.deepcopy(start.progress))
    if not getattr(trainer.task, "coupled_rows", False):
        session.activity.microbatches = inputs.microbatches
    session.on_failure.callback(trainer.exporter.discard_drafts)

    def begin() -> Records:
        records = _begin(session, claim, inputs, trainer, start)
        _open_outputs(session, claim, changes, trainer, start.progress)
        if parts.groups and parts.groups.named:
            log.info(parts.groups.describe())
        session.on_failure.callback(_salvage, trainer)
        return records

    profile = session.config.train.profile
    with session.runtime.monitor.profile(session.path / "profile") if profile else nullcontext():
        try:
            status = trainer.train(begin)
        except NotFinite as error:
            raise_with_cause(parts, trainer, error)
    _close(trainer, status)
    return status


def _claim(session: Session) -> Claim:
    folder, run = RunFolder(session.path), session.config.run
    session.on_failure.callback(folder.abandon)
    result = rank_zero_call(session.peers, "opening the run folder", folder.claim)
    mirror = None
    if run.remote:
        mirror = Mirror(
            run.remote, run.remote_timeout, session.path, session.peers, session.activity
        )
        result = mirror.pull(folder)
    # A branch needs its parent only until it has begun with a checkpoint of its own.
    if run.branch_from and not result.get("checkpoint") and (not result or "parent" in result):
        return Claim(folder, mirror, *branch(session, folder))
    return Claim(folder, mirror, result)


def _check_inputs(parts: Parts, claim: Claim) -> tuple[Inputs, list[str], bool]:
    """Opens the data, and compares it and the config with those that the run had before.

    Also returns the changes that were allowed, and whether they void earlier evaluations.
    """
    session, config, result = parts.session, parts.config, claim.result
    microbatches = config.train.microbatches
    if microbatches == "auto":
        microbatches = session.job.microbatches or result.get("microbatches", 1)
    inputs = parts.inputs(microbatches, session.path)
    decays = parts.schedule(parts.steps(inputs.data, Progress())).decays

    def compare() -> list[Any]:
        job, allowed = session.job, config.run.allow_changes
        now = job.config, inputs.record
        before = setup_to_continue(session.path, result) or now
        inputs.record["samples"] = sample_contents(inputs.data, before[1].get("samples", {}))
        allowed = [*([allowed] if isinstance(allowed, str) else allowed), *(claim.may_differ or ())]
        made = result["step"] if claim.may_differ else result.get("checkpoint")
        check_skips(before[0], now[0], made or 0)
        left_out = keys_left_out(session.path, job)
        changes = check_changes(before, now, allowed, decays, inputs.folder, left_out)
        keep = checkpoints_to_keep(now[0] if claim.may_differ else before[0], job)
        return [changes, changes_scores(changes, before[1], now[1]), keep]

    changes, other_scores, keep = rank_zero_call(
        session.peers, "comparing the config with the run's", compare
    )
    config.checkpointer.keep = session.job.config["checkpointer"]["keep"] = keep
    return inputs, changes, other_scores


def _has_finished(parts: Parts, result: dict[str, Any], steps: int, changes: list[str]) -> bool:
    """If so, it prints the results. A run that stopped early goes on if the cause is changed."""
    if result.get("status") != "finished":
        return False
    may_go_on = any(change.startswith(("train.patience", "hooks")) for change in changes)
    if result["step"] != steps and (result.get("planned_steps") != steps or may_go_on):
        return False
    log.info(f"{parts.session.path} has already finished, at step {result['step']}.")
    log.info(summary(result))
    for change in changes if parts.peers.rank == 0 else ():
        log.warning(f"Its results are from before this change: {change}")
    return True


def _begin(
    session: Session, claim: Claim, inputs: Inputs, trainer: Trainer, start: Start
) -> Records:
    """Records this attempt in the run folder."""
    attempt = None
    if session.peers.rank == 0:
        fields = {"microbatches": inputs.microbatches, "best_since": start.best_since}
        claim.folder.begin(_saved_config(session), inputs.record, **fields)
        attempt = Attempt(session.path, session.job, session.activity, session.peers.size)
        # Going back to a step needs the settings that it was made with, which may change later.
        # The config is kept as text, since strict JSON has no infinity.
        config = json.dumps(_saved_config(session))
        attempt.update(config=config, sets=inputs.record["sets"], **fields)
        attempt.update(devices=f"{session.runtime.devices} x {session.runtime.device_kind}")
        attempt.update(inexact_resume=_resumes_inexactly(session, start.progress.step))
    session.peers.barrier("beginning the run")
    if claim.mirror:
        claim.mirror.fetch_log()
    session.began()
    records = Records(claim.folder, attempt, claim.mirror)
    session.on_failure.callback(records.note_failure)
    if start.problem:
        raise RunError(start.problem)
    if checkpoints := trainer.checkpoints:
        checkpoints.set_aside(start.damaged)
        checkpoints.on_commit = records.note_checkpoint
        session.activity.is_writing = lambda: checkpoints.writing
    session.activity.step = trainer.progress.step
    records.note_start(start.progress, trainer.last_step)
    return records


def _open_outputs(
    session: Session, claim: Claim, changes: list[str], trainer: Trainer, progress: Progress
) -> None:
    """Starts the uploads and the loggers, and says on the console what is about to run."""
    writer, runtime = trainer.writer, session.runtime
    if writer.file:
        writer.file.rewind(progress.step, progress.logged_bytes, progress.logged_checksum)
    if claim.mirror:
        claim.mirror.start(claim.folder.result.get("attempt_id", ""), progress.best_step)
    run_id, config = claim.folder.result.get("id", ""), _saved_config(session)
    writer.start(RunInfo(session.path, run_id, progress.step, config, session.job.sweep))
    count = writer.write_overview(progress.step, runtime.arrays.parameters(trainer.state))

    log.info(f"Run folder: {session.path}\n{count:,} parameters, on {session.devices}")
    for change in changes:
        log.info(f"{'Unlike in the parent' if claim.may_differ else 'Allowed change'}: {change}")
    if progress.step:
        log.info(f"Resuming from step {progress.step}.")
    elif session.job.microbatches:  # recovering from a lack of memory, as the user asked
        log.info("Starting again from step 0.")
    elif claim.result.get("attempt_id") and session.peers.rank == 0:
        log.warning("No checkpoint was ever committed, so the run starts again from step 0.")
    if _resumes_inexactly(session, progress.step) and session.peers.rank == 0:
        log.warning("This resume won't be bit-exact: on a GPU that needs train.deterministic=true.")


def _resumes_inexactly(session: Session, step: int) -> bool:
    """A GPU's fastest kernels sum in an order that differs from one run to the next."""
    return step > 0 and session.on_gpu and not session.config.train.deterministic


def _close(trainer: Trainer, status: str) -> None:
    progress, checkpoints, activity = trainer.progress, trainer.checkpoints, trainer.activity
    activity.enter("save")
    if checkpoints:
        checkpoints.wait()
    trainer.bar.close()
    trainer.records.close(progress, status)
    activity.enter("log", activity.long_grace)
    trainer.writer.close(status)
    if status == "preempted":
        saved = "with a checkpoint" if checkpoints and progress.step else "with nothing saved"
        log.info(f"Stopped at step {progress.step}, {saved}.")
        return
    reason = trainer.stop_reason() if progress.step < trainer.last_step else None
    because = f", as {reason}" if reason else ""
    log.info(f"Finished at step {progress.step}{because}.\n{summary(vars(progress))}".rstrip())
    log.info(f"Run folder: {trainer.path}")


def _salvage(trainer: Trainer) -> None:
    """After a failure. A save that is under way holds good state, so it gets a moment to commit."""
    trainer.bar.close()
    if checkpoints := trainer.checkpoints:
        with suppress(Exception):
            checkpoints.wait(timeout=30.0 if checkpoints.peers.size == 1 else 1.0)
    trainer.writer.close("failed")


def _saved_config(session: Session) -> dict[str, Any]:
    config = session.job.config
    return config | {"run": config["run"] | {"dir": str(session.path)}}
