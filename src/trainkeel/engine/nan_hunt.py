"""Finding why a run has stopped being finite. Nothing here runs until it has."""

import logging
import math
import shlex
import threading
from typing import NoReturn

from trainkeel.base.errors import NotFinite, RunError, Stopped, describe
from trainkeel.base.probe import Probe
from trainkeel.engine import rewind
from trainkeel.engine.examination import Example, examples_of, score
from trainkeel.engine.parts import Parts
from trainkeel.engine.session import Session
from trainkeel.engine.trainer import Trainer

log = logging.getLogger(__name__)

SECONDS_TO_SEARCH = 60.0
SKIP = "To go on without such steps, add train.on_non_finite=skip."
LOWER = "Try a lower optimizer.lr or train.clip_norm=1. debug=nans names the operation."


def raise_with_cause(parts: Parts, trainer: Trainer, error: NotFinite) -> NoReturn:
    """All ranks call this, as all get the same error. The loop can't be used afterwards."""
    session, step, failed = parts.session, error.step, f"{error}."
    phase = session.activity.phase
    try:
        step, cause = _go_back(session, trainer, step) if parts.can_go_back else (step, LOWER)
    except Exception as problem:  # which mustn't hide the error that it was to explain
        log.debug("The search for the cause failed:", exc_info=problem)
        why = "took too long" if isinstance(problem, Stopped) else f"failed ({describe(problem)})"
        replay = shlex.join(["trainkeel", "replay", str(session.path), "--step", str(step)])
        cause = f"The search for the cause {why}. To look at the step, run: {replay}\n{LOWER}"
    if step < error.step:
        failed += f" The first bad step is {step}."
    session.activity.step = step
    session.activity.enter(phase)
    raise RunError(f"{failed} {cause}") from None


def bad_inputs(examples: list[Example]) -> str | None:
    if not (bad := [example for example in examples if example.bad_input]):
        return None
    more = f", as do {len(bad) - 1} more of the batch" if len(bad) > 1 else ""
    return (
        f"The input is bad: {bad[0]} has NaN or infinity in {bad[0].bad_input!r}{more}. "
        f"Mend the data. {SKIP}"
    )


def cause_in(trainer: Trainer, probe: Probe, examples: list[Example]) -> str | None:
    """None if the step's losses, outputs and gradients were all finite."""
    mine = [probe.bad_output(), probe.bad_gradient()]
    layer, parameter = trainer.runtime.peers.fold(
        "the cause of a NaN", mine, lambda a, b: [x or y for x, y in zip(a, b, strict=True)]
    )
    bad = [e for e in examples if e.loss is not None and not math.isfinite(e.loss)]
    if layer and (bad or parameter):
        where = f"The first bad output is that of {layer}."
    elif bad:
        where = "Every layer's output is finite, so look at the loss function."
    elif parameter:
        where = f"Every layer's output is finite, and the first bad gradient is {parameter}'s."
    else:
        return None
    if 0 < len(bad) <= len(examples) / 2:
        more = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
        return (
            bad_inputs(bad)
            or f"It comes from {bad[0]}{more}, whose input is finite. {where} {SKIP}"
        )
    if odd := next((example for example in examples if example.bad_input), None):
        has = f"{odd} has NaN or infinity in {odd.bad_input!r}"
        return f"{where} Unless your model expects it, the cause is that {has}. {LOWER}"
    return f"The input is finite. {where} {LOWER}"


def _go_back(session: Session, failed: Trainer, step: int) -> tuple[int, str]:
    """A bad gradient shows only in the next step's loss, so the step before is examined too."""
    if checkpoints := failed.checkpoints:
        checkpoints.wait()
    failed.bar.close()
    failed.records.note_progress(failed.progress)  # the way back is found in the records
    failed.state = {}  # its memory is needed
    deadline = threading.Timer(SECONDS_TO_SEARCH, session.stop.set)
    deadline.daemon = True
    deadline.start()
    log.info(f"Looking for the cause of a NaN, for at most {SECONDS_TO_SEARCH:.0f} s.")
    with rewind.scratch_folder(session, session.path / ".searching") as scratch:
        route = rewind.plan_replay(session, session.path, step, step - 1, scratch)
        trainer = rewind.follow(session, route, scratch).trainer
        trainer.checkpoints = None
        if trainer.feed.can_seek and (cause := _spoilt_by_input(trainer, step)):
            return step, cause
        rewind.go_to(trainer, step - 2)
        for suspect in range(trainer.progress.step + 1, step + 1):
            if cause := _examine(trainer, suspect):
                return suspect, cause
    return step, "Made again, the step is finite, so the cause isn't in the data or the state."


def _spoilt_by_input(trainer: Trainer, step: int) -> str | None:
    """Needs no step made, however old the checkpoint is, as its weights are known to be finite.

    A NaN that leaves the loss finite with them is one that the model expects, such as a gap.
    """
    item, examples = examples_of(trainer, step)
    if not bad_inputs(examples):
        return None
    score(trainer, item, examples, getattr(trainer.task, "coupled_rows", False))
    return bad_inputs([e for e in examples if e.loss is None or not math.isfinite(e.loss)])


def _examine(trainer: Trainer, step: int) -> str | None:
    trainer.evaluate_if_due()
    item, examples = examples_of(trainer, step)
    score(trainer, item, examples, getattr(trainer.task, "coupled_rows", False))
    probe = Probe(layers=True)
    try:
        with trainer.runtime.probing(trainer.state, probe):
            rewind.go_to(trainer, step)
        trainer.read_stats()
        trainer.check_finite()
    except NotFinite:
        return cause_in(trainer, probe, examples) or f"No layer shows the cause. {LOWER}"
    return None
