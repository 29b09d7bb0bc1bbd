"""train.py: claims the run folder, checks everything, runs the trainer and closes the run.

Until `begin`, a job only locks the folder and fetches a remote's copy into it, so a refusal leaves
the run as it was. What a new branch has been given by then is removed again.
"""

import copy
import json
import logging
from contextlib import nullcontext, suppress
from typing import Any

from trainkeel.base.errors import NotFinite, RunError, Stopped
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.data.inspection import sample_contents
from trainkeel.engine.hook_state import restore_for_evaluation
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
from trainkeel.run import changes
from trainkeel.run.attempts import Attempt
from trainkeel.run.folder import RunFolder, has_reached, setup_to_continue
from trainkeel.safety.resumable_pass import one_evaluation

log = logging.getLogger(__name__)


def train(session: Session, parts: Parts | None = None) -> str:
    """Returns "finished", "preempted" or "paused"."""
    return TrainJob(parts or Parts(session)).run()


class TrainJob:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.session, self.config = parts, parts.session, parts.config
        self.folder = RunFolder(parts.session.path)
        self.mirror: Mirror | None = None
        self.result: dict[str, Any] = {}  # result.json as the last attempt left it, if any
        self.unlike_parent: list[str] = []  # the keys that a new branch may change
        self.changes: list[str] = []  # the allowed ones, in words

    def run(self) -> str:
        parts, session = self.parts, self.session
        try:
            self.claim_folder()
        except Stopped:  # on the way to a branch's first step
            session.on_failure.close()
            return "preempted"
        inputs, other_scores = self.check_inputs()
        if self.has_finished(parts.steps(inputs.data, Progress())):
            return "finished"
        checkpoints = parts.checkpoints(session.path)
        if self.mirror and checkpoints:
            checkpoints = self.mirror.mirrored(checkpoints)
        start = find_start(checkpoints, self.result, bool(self.config.evaluator.target))
        # The number of steps in train.epochs depends on the batch sizes that the run has had.
        if self.has_finished(parts.steps(inputs.data, start.progress)):
            return "finished"
        step, pause_at = start.progress.step, session.job.pause_at
        if pause_at and (step > pause_at or has_reached(self.result, pause_at)):
            return "paused"
        start.best_since = step if other_scores else min(step, self.result.get("best_since", 0))
        start.progress.forget_best_before(start.best_since)

        trainer = parts.trainer(inputs, checkpoints, copy.deepcopy(start.progress))
        trainer.pause_at = pause_at
        if not getattr(trainer.task, "coupled_rows", False):
            session.activity.microbatches = inputs.microbatches
        session.on_failure.callback(trainer.exporter.discard_drafts)
        profile = session.runtime.monitor.profile
        with profile(session.path / "profile") if self.config.train.profile else nullcontext():
            try:
                status = trainer.train(lambda: self.begin(trainer, inputs, start))
            except NotFinite as error:
                raise_with_cause(parts, trainer, error)
        paused = status == "preempted" and self.note_pause(trainer)
        _close(trainer, status)
        return "paused" if paused else status

    def claim_folder(self) -> None:
        """Locks the folder, and fills it from the remote or from a branch's parent."""
        session, folder, run = self.session, self.folder, self.config.run
        session.on_failure.callback(folder.abandon)
        result = rank_zero_call(session.peers, "opening the run folder", folder.claim)
        if url := run.remote:
            self.mirror = Mirror(url, run.remote_timeout, folder, session.peers, session.activity)
            result = self.mirror.pull()
        # A branch needs its parent only until it has begun with a checkpoint of its own.
        if run.branch_from and not result.get("checkpoint") and (not result or "parent" in result):
            result, self.unlike_parent = branch(session, folder)
        self.result = result

    def check_inputs(self) -> tuple[Inputs, bool]:
        """Opens the data, and refuses changes. Also returns whether they void the best step."""
        parts, job, path, result = self.parts, self.session.job, self.folder.path, self.result
        if (microbatches := self.config.train.microbatches) == "auto":
            microbatches = job.microbatches or result.get("microbatches", 1)
        inputs = parts.inputs(microbatches, path)
        decays = parts.schedule(parts.steps(inputs.data, Progress())).decays

        def compare() -> tuple[list[str], bool, int]:
            now, is_new_branch = (job.config, inputs.record), bool(self.unlike_parent)
            before = setup_to_continue(path, result) or now
            inputs.record["samples"] = sample_contents(inputs.data, before[1].get("samples", {}))
            made = result["step"] if is_new_branch else result.get("checkpoint")
            changes.check_skips(before[0], now[0], made or 0)
            allowed = changes.as_list(self.config.run.allow_changes) + self.unlike_parent
            left_out = changes.keys_left_out(path, job)
            found = changes.check_changes(before, now, allowed, decays, inputs.folder, left_out)
            keep = changes.checkpoints_to_keep(now[0] if is_new_branch else before[0], job)
            return found, changes.changes_scores(found, before[1], now[1]), keep

        self.changes, other_scores, keep = rank_zero_call(parts.peers, "comparing configs", compare)
        self.config.checkpointer.keep = job.config["checkpointer"]["keep"] = keep
        return inputs, other_scores

    def has_finished(self, steps: int) -> bool:
        """If so, it prints the results. A run that stopped early goes on if the cause changed."""
        if (result := self.result).get("status") != "finished":
            return False
        may_go_on = any(change.startswith(("train.patience", "hooks")) for change in self.changes)
        if result["step"] != steps and (result.get("planned_steps") != steps or may_go_on):
            return False
        log.info(f"{self.folder.path} has already finished, at step {result['step']}.")
        log.info(summary(result))
        for change in self.changes if self.parts.peers.rank == 0 else ():
            log.warning(f"Its results are from before this change: {change}")
        return True

    def begin(self, trainer: Trainer, inputs: Inputs, start: Start) -> Records:
        """Writes to the run for the first time. A resume has matched its witness by now."""
        session, folder, progress = self.session, self.folder, start.progress
        job, runtime, activity = session.job, session.runtime, session.activity
        config = job.config | {"run": job.config["run"] | {"dir": str(folder.path)}}
        # A GPU's fastest kernels sum in an order that differs from one run to the next.
        inexact = progress.step > 0 and session.on_gpu and not self.config.train.deterministic
        attempt = None
        if session.peers.rank == 0:
            fields: dict = {"microbatches": inputs.microbatches, "best_since": start.best_since}
            folder.begin(config, inputs.record, **fields)
            # Going back needs each attempt's config. It is text, since strict JSON has no infinity.
            fields |= {"config": json.dumps(config), "sets": inputs.record["sets"]}
            fields |= {"processes": session.peers.size, "inexact_resume": inexact}
            fields |= {"devices": f"{runtime.devices} x {runtime.device_kind}"}
            attempt = Attempt(folder.path, job, activity, fields)
        session.peers.barrier("beginning the run")
        if self.mirror:
            self.mirror.fetch_log()
        session.began()
        records = Records(folder, attempt, self.mirror)
        session.on_failure.callback(records.note_failure)
        if start.problem:
            raise RunError(start.problem)
        if checkpoints := trainer.checkpoints:
            checkpoints.set_aside(start.damaged)
            checkpoints.on_commit = records.note_checkpoint
            activity.is_writing = lambda: checkpoints.writing
        activity.step = trainer.progress.step
        records.note_start(progress, trainer.last_step)

        writer, run_id = trainer.writer, folder.result.get("id", "")
        if writer.file:
            writer.file.rewind(progress.step, progress.logged_bytes, progress.logged_checksum)
        if self.mirror:
            self.mirror.start(progress.best_step)
        writer.start(RunInfo(folder.path, run_id, progress.step, config, job.sweep))
        count = writer.write_overview(progress.step, runtime.arrays.parameters(trainer.state))
        session.on_failure.callback(_salvage, trainer)
        self.announce(progress.step, count, inexact)
        return records

    def note_pause(self, trainer: Trainer) -> bool:
        """Records the best score up to `pause_at`. Returns False if a signal came before that.

        A step that the run doesn't evaluate is scored here, and no curve or best step gets that.
        """
        progress, checkpoints = copy.copy(trainer.progress), trainer.checkpoints
        is_cut_short = progress.evaluation_owed or trainer.lr_scale_before_hooks is not None
        if (step := progress.step) != trainer.pause_at or is_cut_short:
            return False
        assert checkpoints and trainer.evaluation
        checkpoints.wait()
        monitor = self.config.train.monitor
        if progress.metrics_step != step or monitor not in progress.metrics:
            state = checkpoints.restore(step, trainer.state)  # the witness has made another step
            trainer.attributes.reset_scalars()
            restore_for_evaluation(
                trainer.attributes, self.config, trainer.runtime, state, checkpoints, step
            )
            try:
                with one_evaluation():
                    scores = trainer.evaluation.run(state, step)
            except Stopped:
                return False
            if monitor not in scores.metrics:
                raise RunError(f"step {step} has no {monitor}. Prune at a step that logs it.")
            mode = trainer.evaluation.monitor_mode(scores.better)
            progress.note_monitored(monitor, mode, scores.metrics[monitor])
        pauses = self.result.get("pauses", {}) | {str(step): progress.best}
        trainer.records.note_progress(trainer.progress, pauses=pauses)
        return True

    def announce(self, step: int, parameters: int, inexact: bool) -> None:
        session, groups = self.session, self.parts.groups
        log.info(f"Run folder: {session.path}\n{parameters:,} parameters, on {session.devices}")
        kind = "Unlike in the parent" if self.unlike_parent else "Allowed change"
        for change in self.changes:
            log.info(f"{kind}: {change}")
        if step:
            log.info(f"Resuming from step {step}.")
        elif session.job.microbatches:  # recovering from a lack of memory, as the user asked
            log.info("Starting again from step 0.")
        elif self.result.get("attempt_id") and session.peers.rank == 0:
            log.warning("No checkpoint was ever committed, so the run starts again from step 0.")
        if inexact and session.peers.rank == 0:
            log.warning(
                "This resume won't be bit-exact: on a GPU that needs train.deterministic=true."
            )
        if groups and groups.named:
            log.info(groups.describe())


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
