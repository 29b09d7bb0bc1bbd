"""Makes a run's step again, shows what was in it, and checks itself against the run's curves."""

import logging
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from trainkeel.base.errors import NotFinite, RunError, Stopped
from trainkeel.base.files import write_json
from trainkeel.base.probe import Probe
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.engine.session import Session
from trainkeel.loggers.console import number, table
from trainkeel.rewind import replay
from trainkeel.rewind.diagnosis import Example, cause_in, examples_of, score
from trainkeel.run.compare import read_curves, shared

log = logging.getLogger(__name__)


MOST_EXAMPLES_SHOWN = 10


def replay_step(session: Session) -> str:
    """The job's request is described in launch/replays.py. Its run.dir is a scratch folder."""
    request, scratch = session.job.request, session.path
    source, step = Path(request["run"]), request["step"]
    route = replay.plan_replay(session, source, request["until"], request["since"], scratch)
    found: dict[str, Any] = {"step": step}
    try:
        again = replay.follow(session, route, scratch)
        trainer = again.trainer
        trainer.checkpoints = None
        if step:
            replay.go_to(trainer, step - 1)
            found |= _examine(again, step, request)
        replay.go_to(trainer, request["until"])
        trainer.read_stats()
    except NotFinite as error:
        log.info(f"In the replay, {error}.")
        request["failed_at"] = error.step
    except Stopped:
        raise RunError("the replay was stopped.") from None
    trainer.bar.close()

    def report() -> str | None:
        mismatch = replay.mismatch(route, source, scratch)
        if not mismatch and max(read_curves(source), default=0) > request.get(
            "failed_at", math.inf
        ):
            mismatch = f"step {request['failed_at']} isn't finite, though the run went on from it."
        checked = _check(mismatch, source, scratch, route.checkpoint)
        if request["output"]:
            write_json(Path(request["output"]), found | checked)
        return mismatch

    # With no step to examine, the replay is diff's, which reads the outcome from the output.
    if (mismatch := rank_zero_call(session.peers, "checking the replay", report)) and step:
        raise RunError(f"the replay didn't reproduce the run: {mismatch}")
    return "finished"


def _examine(again: replay.Replay, step: int, request: dict[str, Any]) -> dict[str, Any]:
    trainer = again.trainer
    trainer.evaluate_if_due()
    item, examples = examples_of(trainer, step)
    score(trainer, item, examples, getattr(trainer.task, "coupled_rows", False))
    examples.sort(key=_severity, reverse=True)
    probe = Probe(layers=request["failed_here"] or _severity(examples[0]) == math.inf)
    if request["debug"]:
        _debug(trainer.task, trainer.flush(), item.batch, examples)
    try:
        with trainer.runtime.probing(trainer.state, probe):
            replay.go_to(trainer, step)
        trainer.read_stats()
    except NotFinite as error:
        log.info(f"In the replay, {error}.")
        request["until"], request["failed_at"] = step, error.step
    norms = _by_group(probe.gradients, again.parts.groups)
    shown = {str(example): example.loss for example in examples[:MOST_EXAMPLES_SHOWN]}
    log.info(
        f"Step {step} has {len(examples)} examples. By loss, before its update:\n{table(shown)}"
    )
    if norms:
        log.info(f"The gradient's norm, before clipping:\n{table(norms)}")
    if step in trainer.skip_steps:
        log.info("The step is in train.skip_steps, so it made no update.")
    elif probe.layers and (cause := cause_in(trainer, probe, examples)):
        log.info(cause)
    return {"examples": [vars(example) for example in examples], "grad_norms": norms}


def _debug(task: Any, state: Any, batch: Any, examples: list[Example]) -> None:
    print("Just before the step. You have task, state, batch and examples. Type c to go on.")
    breakpoint()


def _severity(example: Example) -> float:
    if example.loss is None:
        return -math.inf
    return example.loss if math.isfinite(example.loss) else math.inf


def _by_group(norms: dict[str, float], groups: Any) -> dict[str, float]:
    """With no optimizer.groups, each of the model's outermost parts counts as one."""
    named = {name: group.name for group in groups.named for name, _ in group.held}
    squares: dict[str, float] = defaultdict(float)
    for name, norm in norms.items():
        parts = name.split(".")
        outermost = ".".join(parts[: 2 if parts[1:] and parts[1].isdecimal() else 1])
        for key in ("all", named.get(name, "in no group" if named else outermost)):
            squares[key] += norm * norm
    return {key: math.sqrt(total) for key, total in squares.items()}


def _check(mismatch: str | None, source: Path, scratch: Path, start: int) -> dict[str, Any]:
    again = shared(read_curves(scratch), read_curves(source))
    checked = max((step for step in again if step > start), default=None)
    if checked and not mismatch:
        loss = again[checked].get("train/loss")
        logged = f", where train/loss is {number(loss)}" if loss is not None else ""
        log.info(f"The replay reproduced the logged curves exactly, up to step {checked}{logged}.")
    elif not checked:
        log.info("The run logged nothing in these steps, so the replay couldn't be checked.")
    return {"departure": mismatch, "checked_to": checked}
