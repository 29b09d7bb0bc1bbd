"""run.branch_from: fills a new run folder as its parent was at a step. The job then resumes it."""

import logging
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainkeel.base.errors import NotFinite, UsageError
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.config.keys import differences, flatten, has_role, is_under
from trainkeel.config.schema import FIXED, FREE
from trainkeel.engine.progress import Progress
from trainkeel.engine.session import Session
from trainkeel.rewind import replay
from trainkeel.run import exports
from trainkeel.run.changes import decides_scores
from trainkeel.run.checkpoints import Checkpoints, committed_steps
from trainkeel.run.compare import read_curves, shared
from trainkeel.run.folder import RunFolder, read_result, read_setup
from trainkeel.run.metrics_file import MetricsFile
from trainkeel.run.route import Route, Segment, last_step, read_segments, step_to_check_at

log = logging.getLogger(__name__)


def branch(session: Session, folder: RunFolder) -> tuple[dict[str, Any], list[str]]:
    """Returns the new result.json, and the keys in which the branch may differ from its parent."""
    run, peers = session.config.run, session.peers
    parent = Path(str(run.branch_from)).expanduser().absolute()
    with replay.scratch_folder(session, session.path / ".branching") as scratch:
        step, config = rank_zero_call(peers, "reading the parent", lambda: _check(session, parent))
        route = replay.plan_replay(session, parent, step, step, scratch)
        log.info(f"Branching from {parent}, at step {step}.")
        if earlier_best := _progress(session, scratch, route.checkpoint).best_step:
            replay.copy_checkpoint(session, route, earlier_best, scratch)
        if route.segments:
            _step_forward(session, route, parent, scratch)
        elif peers.rank == 0:
            replay.warn_of_changed_code(session, [_segment_at(parent, step)])
        progress = _progress(session, scratch, step)
        changed = differences(flatten(config), flatten(session.job.config))
        best = None if any(map(decides_scores, changed)) else progress.best
        has_best = best and _fetch_best(session, parent, best, scratch)
        session.activity.enter("start-up", session.activity.long_grace)
        session.runtime.begin(session.config)

        def adopt() -> dict[str, Any]:
            setup, file = read_setup(parent), exports.path_of(scratch, "best")
            assert setup
            _cut_curves(scratch / "metrics.jsonl", progress)
            kept = {"best": exports.describe(file, best["step"])} if best and file.exists() else {}
            since = min(step, _segment_at(parent, step).best_since) if has_best else step
            lineage = {"id": read_result(parent)["id"], "dir": str(parent), "step": step}
            fields = {"step": step, "parent": lineage, "best_since": since, "exports": kept}
            return folder.adopt(scratch, (config, setup[1]), **fields)

        result = rank_zero_call(peers, "branching", adopt)
    # Any setting may differ, but the data's contents only if other data was asked for.
    sections = {key.partition(".")[0] for key in (*flatten(config), *changed, "hooks")}
    other_data = any(is_under(key, ["data"]) and not has_role(key, FREE) for key in changed)
    return result, sorted(sections if other_data else sections - {"data"})


def _step_forward(session: Session, route: Route, parent: Path, scratch: Path) -> None:
    """Makes the steps since the checkpoint again, and refuses unless they were the parent's."""
    step, peers = route.segments[-1].end, session.peers
    row = rank_zero_call(peers, "the check", lambda: step_to_check_at(parent, step, step - 1))
    try:
        replay.take_and_save(replay.follow(session, route, scratch), step, then_to=row)
    except NotFinite as error:
        session.activity.enter("start-up", session.activity.long_grace)  # so it is a refusal
        fix = f"Branch from before that, with run.branch_step={error.step - 1}."
        raise UsageError(f"In the parent, {error}. {fix}") from None
    session.activity.enter("start-up", session.activity.long_grace)
    doubt = rank_zero_call(
        peers, "the check", partial(_doubt, session, route, row, parent, scratch)
    )
    allowed = session.config.run.allow_changes
    if doubt and "step" not in ([allowed] if isinstance(allowed, str) else allowed):
        raise UsageError(
            f"{doubt}\nBranch from a step that has a checkpoint, such as run.branch_step="
            f"{route.checkpoint}. Or accept another state, with 'run.allow_changes=[step]'."
        )
    if doubt and peers.rank == 0:
        log.warning(doubt)


def _doubt(session: Session, route: Route, row: int, parent: Path, scratch: Path) -> str | None:
    """Returns why the state that was made again isn't the parent's, or may not be."""
    if mismatch := replay.mismatch(route, parent, scratch):
        return f"The parent's steps weren't reproduced: {mismatch}"
    compared = shared(read_curves(scratch), read_curves(parent)).get(row, ())
    if any(key.startswith("train/") for key in compared):
        return None
    cause = replay.changed_code(route.segments)
    if any(segment.processes != session.peers.size for segment in route.segments):
        cause = "The parent had another number of processes."
    return cause and f"{cause} No logged row can show that its steps were reproduced."


def _progress(session: Session, scratch: Path, step: int) -> Progress:
    checkpoints = Checkpoints(scratch, None, session.peers)
    return Progress.unpack(checkpoints.read_progress(step)) if step else Progress()


def _fetch_best(session: Session, parent: Path, best: dict[str, Any], scratch: Path) -> bool:
    """Gets the weights of the parent's best step so far. Returns whether that was possible."""

    def copy() -> bool:
        if not best.get("weights") and best["step"] in committed_steps(scratch):
            return True
        result = read_result(parent)
        with suppress(FileNotFoundError):
            shutil.copyfile(exports.path_of(parent, "best"), exports.path_of(scratch, "best"))
        recorded = exports.recorded(parent, result)
        if result.get("best") == best and exports.is_as_recorded(scratch, "best", recorded):
            return True
        exports.path_of(scratch, "best").unlink(missing_ok=True)
        return False

    if rank_zero_call(session.peers, "copying the best weights", copy):
        return True
    log.info(f"The weights of the parent's best step, {best['step']}, have been pruned.")
    found = None
    with replay.scratch_folder(session, scratch / "best") as folder, suppress(UsageError):
        route = replay.plan_replay(session, parent, best["step"], best["step"] - 1, folder)
        again = replay.follow(session, route, folder)
        trainer = again.trainer
        replay.go_to(trainer, best["step"] - 1)
        trainer.evaluate_if_due()
        trainer.checkpoints, trainer.replays_best = None, True
        trainer.take_steps(until=best["step"])
        trainer.evaluate_if_due()
        replay.close(again)
        if (found := trainer.progress.best) == best and session.peers.rank == 0:
            (folder / ".best.next").replace(exports.path_of(scratch, "best"))
    if found != best:
        log.info("They can't be made again, so the branch chooses among its own steps.")
    return found == best


def _cut_curves(path: Path, progress: Progress) -> None:
    """Leaves the rows that the checkpoint saw. The branch evaluates its first step itself."""
    MetricsFile(path).rewind(progress.step, progress.logged_bytes, progress.logged_checksum)
    if path.exists() and path.stat().st_size > progress.logged_bytes:
        os.truncate(path, progress.logged_bytes)


def _segment_at(parent: Path, step: int) -> Segment:
    segments = read_segments(parent, last_step(parent))
    return next((segment for segment in segments if step <= segment.end), segments[-1])


def _check(session: Session, parent: Path) -> tuple[int, dict[str, Any]]:
    """Returns the step, and the parent's config at it, but for the keys that name the run."""
    run = session.config.run
    last_step(parent)  # refuses a folder that isn't a run's
    if session.config.checkpointer.store is None:
        raise UsageError("A branch starts from a checkpoint. Leave checkpointer=none out.")
    if run.branch_step is None and not committed_steps(parent):
        raise UsageError(f"{parent} has no checkpoint. Say where to branch, with run.branch_step.")
    step = committed_steps(parent)[0] if run.branch_step is None else run.branch_step
    config = _segment_at(parent, step).config | {"run": session.job.config["run"]}
    for key, (was, now) in differences(flatten(config), flatten(session.job.config)).items():
        if has_role(key, FIXED):
            raise UsageError(
                f"The parent has {key}={was}, and its state doesn't fit {now}. Give a branch the "
                "parent's overrides too, or use run.init_from to keep only the weights."
            )
    return step, config
