"""Going back: the resume path, aimed at any step of a run. That run's folder is only read.

A checkpoint is copied to a scratch folder, and the ordinary trainer goes on from it there, under
the settings that the run had at the time. Branching, replay and the search for a NaN start here.
"""

import glob
import json
import logging
import os
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trainkeel.base import tree
from trainkeel.base.errors import RunError, UsageError
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.config import paths
from trainkeel.config.keys import differences, flatten, has_role, lookup
from trainkeel.config.schema import PER_MACHINE, UNNAMED, Config
from trainkeel.engine.parts import Parts
from trainkeel.engine.records import Records
from trainkeel.engine.resume import find_start
from trainkeel.engine.session import Session
from trainkeel.engine.trainer import Trainer
from trainkeel.loggers import RunInfo
from trainkeel.run import compare, user_code
from trainkeel.run.attempts import read_attempts
from trainkeel.run.checkpoints import Checkpoints, committed_steps
from trainkeel.run.folder import read_result, read_setup

log = logging.getLogger(__name__)


class Segment(NamedTuple):
    """The steps after `start`, up to `end`, which were all made with the same settings."""

    start: int
    end: int
    config: dict[str, Any]
    sets: dict[str, Any]  # as in data.json
    microbatches: int
    processes: int
    code: dict[str, str]  # a checksum of each of the user's files
    best_since: int  # the first step whose evaluation could be the best


def read_segments(run: Path) -> list[Segment]:
    """Divides a run's steps wherever a resume changed the settings."""
    if not ((result := read_result(run)) and (setup := read_setup(run))):
        raise UsageError(f"{run} isn't a run folder on this machine. Check the path.")
    # A running job's curves are ahead of its result.json.
    end = max([result.get("step", 0), *committed_steps(run), *compare.read_curves(run)])
    latest = Segment(0, end, setup[0], setup[1]["sets"], result.get("microbatches", 1), 1, {}, 0)
    segments: list[Segment] = []
    for attempt in reversed(read_attempts(run).values()):
        later, start = segments[0] if segments else latest, attempt.get("from_step")
        if start is None or (segments and start >= later.start):  # nothing of its work is left
            continue
        own = {key: attempt[key] for key in Segment._fields if key in attempt}
        own.setdefault("best_since", 0)
        if "config" in own:
            own["config"] = json.loads(own["config"])
        segment = later._replace(start=start, end=later.start if segments else end, **own)
        if segments and _train_alike(segment, later):
            segments[0] = later._replace(start=start, code=segment.code | later.code)
        else:
            segments.insert(0, segment)
    return segments or [latest]


def _train_alike(a: Segment, b: Segment) -> bool:
    keys = differences(flatten(a.config), flatten(b.config))
    fields = ("sets", "microbatches", "processes", "best_since")
    same = all(getattr(a, name) == getattr(b, name) for name in fields)
    same &= all(b.code.get(name, digest) == digest for name, digest in a.code.items())
    return same and all(has_role(key, UNNAMED | PER_MACHINE) for key in keys)


def find_route(run: Path, since: int, until: int) -> tuple[str, int, list[Segment]]:
    """Returns the folder with the last checkpoint up to `since`, its step, and the way to `until`.

    The folder is the run's or a parent's, and step 0 stands for the start.
    """
    segments, parent = read_segments(run), read_result(run).get("parent") or {}
    began, end = segments[0].start, segments[-1].end
    if until > end:
        raise UsageError(f"{run} has got only to step {end}. Choose that or an earlier step.")
    checkpoint = max((step for step in committed_steps(run) if step <= since), default=0)
    own = [s._replace(start=max(s.start, checkpoint), end=min(s.end, until)) for s in segments]
    own = [segment for segment in own if segment.start < segment.end]
    if checkpoint >= began:  # a branch may also keep an earlier step of its parent's, as its best
        return str(run), checkpoint, own
    if not (parent and read_result(Path(parent["dir"])).get("id") == parent["id"]):
        raise UsageError(
            f"{run} has no checkpoint that early. It began at step {began} of another run, which "
            f"isn't in {parent.get('dir', 'a known place')}. Put it back, or take a later step."
        )
    folder, checkpoint, way = find_route(Path(parent["dir"]), min(since, began), min(until, began))
    return folder, checkpoint, way + own


def step_to_check_at(run: Path, step: int) -> int:
    """Returns the step of the logged row that covers `step`, unless the settings change before."""
    rows = compare.training_rows(compare.read_curves(run))
    row = min((row for row in rows if row >= step), default=step)
    _, _, segments = find_route(run, step - 1, row)
    return row if segments[-1].start < step else step


def changed_code(segments: list[Segment]) -> str | None:
    changed = sorted({name for each in segments for name in user_code.changed_since(each.code)})
    return f"The code has changed since the run: {', '.join(changed)}." if changed else None


class Replay:
    """Makes steps of the run in `source` again, in `scratch`. All ranks make each call."""

    def __init__(
        self, session: Session, source: Path, scratch: Path, since: int, until: int
    ) -> None:
        """Fills `scratch` as `source` was at its last checkpoint up to `since`."""
        self._session, self.peers = session, session.peers
        self.source, self.scratch = source, scratch
        session.on_failure.callback(self._remove_scratch)
        self._running = session.on_failure.enter_context(ExitStack())

        def copy_curves() -> tuple[str, int, list[Segment]]:
            route = find_route(source, since, until)
            self._remove_scratch()
            scratch.mkdir(parents=True, exist_ok=True)
            for name in ("metrics.jsonl", ".metrics.jsonl.copy"):
                if (curves := Path(route[0], name)).exists():
                    shutil.copyfile(curves, scratch / name)
            return route

        while True:
            folder, self.first, segments = rank_zero_call(self.peers, "going back", copy_curves)
            self._folder, self.segments = Path(folder), [Segment(*each) for each in segments]
            if not self.first or self.copy_checkpoint(self.first):
                break

    def copy_checkpoint(self, step: int) -> bool:
        """Returns False if it is gone, as a run that is still going prunes its checkpoints."""
        theirs, ours = (Checkpoints(run, None, self.peers) for run in (self._folder, self.scratch))
        try:
            ours.copy_from(theirs, step)
        except RunError as error:
            if step not in rank_zero_call(self.peers, "listing checkpoints", theirs.steps):
                return False
            if theirs.damage(step):
                fix = "Put it back from a copy, or move it away to start from an earlier one."
            else:
                fix = f"The checkpoint is whole. Make room for a copy in {self.scratch.parent}."
            raise UsageError(f"{error}. {fix}") from None
        return True

    def start(self) -> Trainer:
        """Makes all segments but the last, and returns the trainer that is about to make that."""
        for segment in self.segments[:-1]:
            save_at(self._resume(segment), segment.end)
        return self._resume(self.segments[-1])

    def stop(self) -> None:
        """Ends the trainer and its data workers. An error after this counts as a refusal."""
        self._running.close()
        self._session.activity.enter("start-up", self._session.activity.long_grace)

    def close(self) -> None:
        self.stop()
        self.peers.barrier("leaving the scratch folder")
        self._remove_scratch()

    def compare_curves(self) -> tuple[compare.Curves, str | None]:
        """Returns the values that can be compared with the run's, and why they differ, if so."""
        again, logged = compare.read_curves(self.scratch), compare.read_curves(self.source)
        # Where the settings changed, the run kept the evaluation that it had made before.
        for step in (segment.start for segment in self.segments[1:]):
            again[step] = {k: v for k, v in again.get(step, {}).items() if k.startswith("train/")}
        again = compare.shared(again, logged)
        found = compare.first_in_curves(again, logged)
        why = changed_code(self.segments) or (
            "The machine, the versions or the number of processes may differ from the run's, or "
            "it ran on a GPU without train.deterministic. The drill finds other causes."
        )
        return again, f"at step {found.step}, {found.what}. {why}" if found else None

    def _resume(self, segment: Segment) -> Trainer:
        self.stop()
        session, scratch = self._session, self.scratch
        config = _config_for(segment, session.job.config, scratch)
        job, settings = replace(session.job, kind="train", config=config), Config(**config)
        session = replace(session, job=job, config=settings, path=scratch, on_failure=self._running)
        self.parts = parts = Parts(session)
        parts.runtime.begin(settings)
        inputs = parts.inputs(segment.microbatches, self._folder)
        if changed := compare.differing(inputs.record["sets"], segment.sets):
            raise UsageError(
                f"The {changed[0]} set has changed since the run made step {segment.start + 1}, "
                "so its steps can't be made again. Put the old data back."
            )
        checkpoints = parts.checkpoints(scratch)
        progress = find_start(checkpoints, {}, bool(settings.evaluator.target)).progress
        progress.forget_best_before(segment.best_since)
        trainer = parts.trainer(inputs, checkpoints, progress)
        size, checksum = progress.logged_bytes, progress.logged_checksum

        def begin() -> Records:
            if trainer.writer.file:
                trainer.writer.file.rewind(segment.start, size, checksum)
            trainer.writer.start(RunInfo(scratch, "", segment.start, segment.config, None))
            return trainer.records

        log.info(f"Making steps {segment.start + 1} to {segment.end} again.")
        self._running.callback(lambda: trainer.bar.close())
        trainer.replaying = True
        trainer.start(begin)
        return trainer

    def _remove_scratch(self) -> None:
        if self.peers.rank == 0:
            shutil.rmtree(self.scratch, ignore_errors=True)


def go_to(trainer: Trainer, step: int) -> None:
    """Ends before that step's evaluation."""
    if trainer.progress.step < step:
        trainer.evaluate_if_due()
        trainer.take_steps(until=step)
    if trainer.progress.step < step:
        raise UsageError(
            f"Made again, the run ends at step {trainer.progress.step}, before {step}. Its data or "
            "its code must have changed."
        )


def save_at(trainer: Trainer, step: int) -> None:
    """Saves that step, and no later one."""
    go_to(trainer, step)
    trainer.save()
    assert trainer.checkpoints
    trainer.checkpoints.wait()
    trainer.checkpoints = None


def _config_for(segment: Segment, now: dict[str, Any], scratch: Path) -> dict[str, Any]:
    """Returns the segment's config with no logger, for the processes of the job that has `now`."""

    def follow_move(key: tree.KeyPath, value: Any) -> Any:
        path = os.path.expanduser(value) if isinstance(value, str) else ""
        is_gone = os.path.isabs(path) and not (os.path.exists(path) or glob.glob(path))
        return (is_gone and lookup(now["data"], tree.dotted(key))) or value

    config: dict = paths.after_a_move(segment.config) | {"logger": {}, "cluster": now["cluster"]}
    config["run"] |= {"dir": str(scratch), "remote": None}
    config["train"] = config["train"] | {"verify_every": None}
    config["run"]["allow_changes"] = now["run"]["allow_changes"]
    if all(each["fingerprint"] for each in segment.sets.values()):  # so other data would show
        config["data"] = tree.map_leaves(follow_move, config["data"])
    if config["checkpointer"]["store"] is None:
        config["checkpointer"] = now["checkpointer"]
    return config
