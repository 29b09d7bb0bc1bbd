"""run.branch_from: fills a new run folder as its parent was at a step. The job then resumes it."""

import logging
from pathlib import Path
from typing import Any

from trainkeel.base.errors import NotFinite, UsageError
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.config.keys import differences, flatten, has_role, is_under
from trainkeel.config.schema import FIXED, FREE
from trainkeel.engine import past
from trainkeel.engine.progress import Progress
from trainkeel.engine.session import Session
from trainkeel.run.checkpoints import Checkpoints, committed_steps
from trainkeel.run.folder import RunFolder, read_result, read_setup
from trainkeel.run.route import Leg, Route, last_step, read_legs

log = logging.getLogger(__name__)


def branch(session: Session, folder: RunFolder) -> tuple[dict[str, Any], list[str]]:
    """Returns the new result.json, and the keys in which the branch may differ from its parent."""
    run, peers = session.config.run, session.peers
    parent = Path(str(run.branch_from)).expanduser().absolute()
    with past.scratch_folder(session, session.path / ".branching") as scratch:
        step, config = rank_zero_call(peers, "reading the parent", lambda: _check(session, parent))
        route = past.set_out(session, parent, step, step, scratch)
        log.info(f"Branching from {parent}, at step {step}.")
        _copy_best(session, route, scratch)
        if route.legs:
            _step_forward(session, route, parent, scratch)
        elif peers.rank == 0:
            past.warn_of_changed_code(session, [_leg_at(parent, step)])

        def adopt() -> dict[str, Any]:
            setup = read_setup(parent)
            assert setup
            lineage = {"id": read_result(parent)["id"], "dir": str(parent), "step": step}
            return folder.adopt(scratch, (config, setup[1]), step=step, parent=lineage)

        result = rank_zero_call(peers, "branching", adopt)
    return result, _may_differ(config, session.job.config)


def _step_forward(session: Session, route: Route, parent: Path, scratch: Path) -> None:
    try:
        past.take_and_save(past.follow(session, route, scratch), route.legs[-1].end)
    except NotFinite as error:
        session.activity.enter("start-up", session.activity.long_grace)  # so it is a refusal
        mend = f"Branch from before that, with run.branch_step={error.step - 1}."
        raise UsageError(f"In the parent, {error}. {mend}") from None
    if session.peers.rank == 0 and (departure := past.departure(route, parent, scratch)):
        log.warning(f"The parent's steps weren't reproduced exactly: {departure}")
    session.activity.enter("start-up", session.activity.long_grace)
    session.runtime.begin(session.config)


def _leg_at(parent: Path, step: int) -> Leg:
    legs = read_legs(parent, last_step(parent))
    return next((leg for leg in legs if step <= leg.end), legs[-1])


def _check(session: Session, parent: Path) -> tuple[int, dict[str, Any]]:
    """The step, and the parent's config at it, apart from the keys that say which run this is."""
    run = session.config.run
    last_step(parent)  # refuses a folder that isn't a run's
    if session.config.checkpointer.store is None:
        raise UsageError("A branch starts from a checkpoint. Leave checkpointer=none out.")
    if run.branch_step is None and not committed_steps(parent):
        raise UsageError(f"{parent} has no checkpoint. Say where to branch, with run.branch_step.")
    step = committed_steps(parent)[0] if run.branch_step is None else run.branch_step
    config = _leg_at(parent, step).config | {"run": session.job.config["run"]}
    for key, (was, now) in differences(flatten(config), flatten(session.job.config)).items():
        if has_role(key, FIXED):
            raise UsageError(
                f"The parent has {key}={was}, and its state doesn't fit {now}. Give a branch the "
                "parent's overrides too, or use run.init_from to keep only the weights."
            )
    return step, config


def _copy_best(session: Session, route: Route, scratch: Path) -> None:
    """The branch's best step may be one of its parent's."""
    if route.checkpoint:
        saved = Checkpoints(scratch, None, session.peers).read_progress(route.checkpoint)
        if best := Progress.unpack(saved).best_step:
            past.copy_checkpoint(session, route, best, scratch)


def _may_differ(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Any setting may. The data's contents may only if other data was asked for."""
    old, new = flatten(old), flatten(new)
    sections = {"hooks", *(key.partition(".")[0] for key in (*old, *new))}
    other_data = any(is_under(k, ["data"]) and not has_role(k, FREE) for k in differences(old, new))
    return sorted(sections if other_data else sections - {"data"})
