"""run.branch_from: fills a new run folder as its parent was at a step. The job then resumes it."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeel.base.errors import NotFinite, UsageError
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.config.keys import differences, flatten, has_role, is_under
from trainkeel.config.schema import FIXED, FREE, MOVABLE
from trainkeel.engine.progress import Progress
from trainkeel.engine.session import Session
from trainkeel.rewind.replay import (
    Replay,
    Segment,
    changed_code,
    go_to,
    read_segments,
    save_at,
    step_to_check_at,
)
from trainkeel.run import exports
from trainkeel.run.changes import as_list, decides_scores
from trainkeel.run.checkpoints import Checkpoints, committed_steps
from trainkeel.run.compare import training_rows
from trainkeel.run.folder import RunFolder, read_result, read_setup
from trainkeel.run.metrics_file import MetricsFile

log = logging.getLogger(__name__)


def branch(session: Session, folder: RunFolder) -> tuple[dict[str, Any], list[str]]:
    """Returns the new result.json, and the keys in which the branch may differ from its parent."""
    run, peers, now = session.config.run, session.peers, session.job.config
    parent, scratch = Path(str(run.branch_from)).expanduser().absolute(), folder.path / ".branching"
    if session.config.checkpointer.store is None:
        raise UsageError("A branch starts from a checkpoint. Leave checkpointer=none out.")
    step, fields = rank_zero_call(peers, "reading the parent", lambda: _at(parent, run.branch_step))
    segment = Segment(*fields)
    config = segment.config | {"run": now["run"]}
    changed = differences(flatten(config), flatten(now))
    if key := next((key for key in changed if has_role(key, FIXED)), None):
        raise UsageError(
            f"The parent has {key}={changed[key][0]}, and its state doesn't fit {changed[key][1]}. "
            "Give a branch the parent's overrides too, or keep only the weights with run.init_from."
        )

    replay = Replay(session, parent, scratch, since=step, until=step)
    log.info(f"Branching from {parent}, at step {step}.")
    if peers.rank == 0 and (code := changed_code(replay.segments or [segment])):
        log.warning(f"{code} Every step from here on is made with the new code.")
    if earlier_best := _progress(replay, replay.first).best_step:
        replay.copy_checkpoint(earlier_best)
    if replay.segments:
        _step_forward(replay, step, "step" in as_list(run.allow_changes))
    progress = _progress(replay, step)
    # Data in another place may be the same. If it isn't, the job forgets the best step later.
    other_scores = any(decides_scores(key) and not has_role(key, MOVABLE) for key in changed)
    best = None if other_scores else progress.best
    has_best = best and (
        rank_zero_call(peers, "copying the best weights", lambda: _copy_best(parent, best, scratch))
        or _remake_best(session, parent, best, scratch)
    )
    replay.stop()
    session.runtime.begin(session.config)

    def adopt() -> dict[str, Any]:
        setup, file = read_setup(parent), exports.path_of(scratch, "best")
        assert setup
        _cut_curves(scratch / "metrics.jsonl", progress)
        kept = {"best": exports.describe(file, best["step"])} if best and file.exists() else {}
        since = min(step, segment.best_since) if has_best else step
        lineage = {"id": read_result(parent)["id"], "dir": str(parent), "step": step}
        fields = {"step": step, "parent": lineage, "best_since": since, "exports": kept}
        return folder.adopt(scratch, (config, setup[1]), **fields)

    result = rank_zero_call(peers, "branching", adopt)
    replay.close()
    # Any setting may differ, but the data's contents only if other data was asked for.
    sections = {key.partition(".")[0] for key in (*flatten(config), *changed, "hooks")}
    other_data = any(is_under(key, ["data"]) and not has_role(key, FREE) for key in changed)
    return result, sorted(sections if other_data else sections - {"data"})


def _at(parent: Path, step: int | None) -> tuple[int, Segment]:
    """Returns the step, by default the last checkpoint's, and the segment that it is in."""
    segments = read_segments(parent)
    if step is None and not committed_steps(parent):
        raise UsageError(f"{parent} has no checkpoint. Say where to branch, with run.branch_step.")
    step = committed_steps(parent)[0] if step is None else step
    return step, next((segment for segment in segments if step <= segment.end), segments[-1])


def _step_forward(replay: Replay, step: int, any_state: bool) -> None:
    """Makes the steps since the checkpoint again, and refuses unless they were the parent's."""
    peers = replay.peers
    row = rank_zero_call(peers, "the check", lambda: step_to_check_at(replay.source, step))
    try:
        save_at(trainer := replay.start(), step)
        go_to(trainer, row)
    except NotFinite as error:
        replay.stop()
        fix = f"Branch from before that, with run.branch_step={error.step - 1}."
        raise UsageError(f"In the parent, {error}. {fix}") from None
    replay.stop()
    doubt = rank_zero_call(peers, "the check", lambda: _doubt(replay, row))
    if doubt and not any_state:
        raise UsageError(
            f"{doubt}\nBranch from a step that has a checkpoint, such as run.branch_step="
            f"{replay.first}. Or accept another state, with 'run.allow_changes=[step]'."
        )
    if doubt and peers.rank == 0:
        log.warning(doubt)


def _doubt(replay: Replay, row: int) -> str | None:
    """Returns why the state that was made again isn't the parent's, or may not be."""
    compared, mismatch = replay.compare_curves()
    if mismatch or row in training_rows(compared):
        return mismatch and f"The parent's steps weren't reproduced: {mismatch}"
    cause = changed_code(replay.segments)
    if any(segment.processes != replay.peers.size for segment in replay.segments):
        cause = "The parent had another number of processes."
    return cause and f"{cause} No logged row can show that its steps were reproduced."


def _progress(replay: Replay, step: int) -> Progress:
    checkpoints = Checkpoints(replay.scratch, None, replay.peers)
    return Progress.unpack(checkpoints.read_progress(step)) if step else Progress()


def _copy_best(parent: Path, best: dict[str, Any], scratch: Path) -> bool:
    """Returns whether `scratch` then has the weights of the parent's best step so far."""
    if not best.get("weights") and best["step"] in committed_steps(scratch):
        return True
    result, copy = read_result(parent), exports.path_of(scratch, "best")
    with suppress(FileNotFoundError):
        shutil.copyfile(exports.path_of(parent, "best"), copy)
    recorded = exports.recorded(parent, result)
    if result.get("best") != best or not exports.is_as_recorded(scratch, "best", recorded):
        copy.unlink(missing_ok=True)
    return copy.exists()


def _remake_best(session: Session, parent: Path, best: dict[str, Any], scratch: Path) -> bool:
    log.info(f"The weights of the parent's best step, {best['step']}, have been pruned.")
    with suppress(UsageError):
        replay = Replay(session, parent, scratch / "best", best["step"] - 1, best["step"])
        go_to(trainer := replay.start(), best["step"] - 1)
        trainer.evaluate_if_due()
        trainer.checkpoints, trainer.replays_best = None, True
        go_to(trainer, best["step"])
        trainer.evaluate_if_due()
        replay.stop()
        if trainer.progress.best == best:
            if replay.peers.rank == 0:
                (replay.scratch / ".best.next").replace(exports.path_of(scratch, "best"))
            return True
    log.info("They can't be made again, so the branch chooses among its own steps.")
    return False


def _cut_curves(path: Path, progress: Progress) -> None:
    """Leaves the rows that the checkpoint saw. The branch evaluates its first step itself."""
    MetricsFile(path).rewind(progress.step, progress.logged_bytes, progress.logged_checksum)
    if path.exists() and path.stat().st_size > progress.logged_bytes:
        os.truncate(path, progress.logged_bytes)
