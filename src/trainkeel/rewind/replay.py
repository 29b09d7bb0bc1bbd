"""Going back: the resume path, aimed at any step of a run. That run's folder is only read.

A checkpoint is copied to a scratch folder, and the ordinary loop goes on from it there, under the
settings that the run had at the time. Branching, replay and the search for a NaN start here.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from trainkeel.base.errors import RunError, UsageError
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.peers import CollectiveError
from trainkeel.config import paths
from trainkeel.config.schema import Config
from trainkeel.engine.parts import Inputs, Parts
from trainkeel.engine.records import Records
from trainkeel.engine.resume import find_start
from trainkeel.engine.session import Session
from trainkeel.engine.trainer import Trainer
from trainkeel.loggers import RunInfo
from trainkeel.run import user_code
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.compare import differing, first_in_curves, read_curves, shared
from trainkeel.run.route import Route, Segment, find_route

log = logging.getLogger(__name__)


@dataclass
class Replay:
    """A trainer that makes steps again, and the parts that it was built from."""

    parts: Parts
    trainer: Trainer


@contextmanager
def scratch_folder(session: Session, path: Path) -> Iterator[Path]:
    """Yields a folder that starts empty, and is removed afterwards."""

    def remove() -> None:
        if session.peers.rank == 0:
            shutil.rmtree(path, ignore_errors=True)

    remove()
    session.on_failure.callback(remove)  # the watchdog may end the process from another thread
    yield path
    session.peers.barrier("leaving the scratch folder")
    remove()


def plan_replay(session: Session, source: Path, step: int, since: int, scratch: Path) -> Route:
    """Fills `scratch` as `source` was at its last checkpoint up to `since`."""

    def copy() -> dict:
        route = find_route(source, step, since)
        scratch.mkdir(parents=True, exist_ok=True)
        for name in ("metrics.jsonl", ".metrics.jsonl.copy"):
            if (curves := Path(route.folder, name)).exists():
                shutil.copyfile(curves, scratch / name)
        return asdict(route)

    while True:
        route = Route.unpack(rank_zero_call(session.peers, "finding a checkpoint", copy))
        if not route.checkpoint or copy_checkpoint(session, route, route.checkpoint, scratch):
            return route


def copy_checkpoint(session: Session, route: Route, step: int, scratch: Path) -> bool:
    """Returns False if it is gone, as a run that is still going prunes its checkpoints."""
    theirs, ours = (Checkpoints(Path(p), None, session.peers) for p in (route.folder, scratch))
    try:
        ours.copy_from(theirs, step)
    except (RunError, CollectiveError) as error:
        if step not in rank_zero_call(session.peers, "listing checkpoints", theirs.steps):
            return False
        if theirs.damage(step):
            fix = "Put it back from a copy, or move it away to start from an earlier one."
        else:
            fix = f"The checkpoint is whole. Make room for a copy of it in {scratch.parent}."
        raise UsageError(f"{error}. {fix}") from None
    return True


def follow(session: Session, route: Route, scratch: Path) -> Replay:
    """Takes all but the last segment, and returns the trainer that is about to take that one."""
    warn_of_changed_code(session, route.segments)
    for segment in route.segments[:-1]:
        take_and_save(_resume(session, route, segment, scratch), segment.end)
    return _resume(session, route, route.segments[-1], scratch)


def warn_of_changed_code(session: Session, segments: list[Segment]) -> None:
    if session.peers.rank == 0 and (changed := changed_code(segments)):
        log.warning(f"{changed} Every step from here on is made with the new code.")


def take_and_save(again: Replay, step: int, then_to: int = 0) -> None:
    """Saves `step`. Any further steps are made only for the rows that they log."""
    trainer = again.trainer
    go_to(trainer, step)
    trainer.save()
    assert trainer.checkpoints
    trainer.checkpoints.wait()
    trainer.checkpoints = None
    go_to(trainer, then_to)
    close(again)


def close(again: Replay) -> None:
    again.trainer.bar.close()
    again.parts.session.on_failure.close()  # ends its data workers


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


def mismatch(route: Route, source: Path, scratch: Path) -> str | None:
    """Says where the curves that were made again leave the run's own, and why that may be."""
    again, logged = read_curves(scratch), read_curves(source)
    # Where the settings changed, the run kept the evaluation that it had made before.
    for step in (segment.start for segment in route.segments[1:]):
        again[step] = {k: v for k, v in again.get(step, {}).items() if k.startswith("train/")}
    if not (found := first_in_curves(shared(again, logged), logged)):
        return None
    why = changed_code(route.segments) or (
        "The machine, the versions or the number of processes may differ from the run's, or "
        "it ran on a GPU without train.deterministic. The drill finds other causes."
    )
    return f"at step {found.step}, {found.what}. {why}"


def changed_code(segments: list[Segment]) -> str | None:
    changed = sorted(
        {name for segment in segments for name in user_code.changed_since(segment.code)}
    )
    return f"The code has changed since the run: {', '.join(changed)}." if changed else None


def _resume(session: Session, route: Route, segment: Segment, scratch: Path) -> Replay:
    parts = Parts(_as_it_was(session, segment, scratch))
    session.activity.enter("start-up", session.activity.long_grace)
    session.runtime.begin(parts.config)
    inputs = parts.inputs(segment.microbatches, Path(route.folder))
    checkpoints = parts.checkpoints(scratch)
    _check_data(inputs, segment)
    progress = find_start(checkpoints, {}, bool(parts.config.evaluator.target)).progress
    progress.forget_best_before(segment.best_since)
    trainer = parts.trainer(inputs, checkpoints, progress)
    size, checksum = progress.logged_bytes, progress.logged_checksum

    def begin() -> Records:
        if trainer.writer.file:
            trainer.writer.file.rewind(segment.start, size, checksum)
        trainer.writer.start(RunInfo(scratch, "", segment.start, segment.config, None))
        return trainer.records

    log.info(f"Making steps {segment.start + 1} to {segment.end} again.")
    trainer.replaying = True
    trainer.start(begin)
    return Replay(parts, trainer)


def _as_it_was(session: Session, segment: Segment, scratch: Path) -> Session:
    """Returns a session with the segment's config, but no logger, in this job's processes."""
    config: dict = paths.after_a_move(segment.config) | {"logger": {}}
    now = session.job.config
    config["run"] = config["run"] | {
        "dir": str(scratch),
        "remote": None,
        "allow_changes": now["run"]["allow_changes"],
    }
    config["cluster"] = now["cluster"]
    if config["checkpointer"]["store"] is None:
        config["checkpointer"] = now["checkpointer"]
    job = replace(session.job, kind="train", config=config)
    own = session.on_failure.enter_context(ExitStack())
    settings = Config.model_validate(config)
    return replace(session, job=job, config=settings, path=scratch, on_failure=own)


def _check_data(inputs: Inputs, segment: Segment) -> None:
    if changed := differing(inputs.record["sets"], segment.sets):
        raise UsageError(
            f"The {changed[0]} set has changed since the run made step {segment.start + 1}, so its "
            "steps can't be made again. Put the old data back."
        )
