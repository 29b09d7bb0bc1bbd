"""Finding why a run has stopped being finite. Nothing here runs until it has."""

import logging
import math
import shlex
import threading
from typing import NoReturn

from trainkeel.base.errors import NotFinite, RunError, Stopped, describe
from trainkeel.base.probe import Probe
from trainkeel.engine import past
from trainkeel.engine.examination import Example, examples_of, score
from trainkeel.engine.loop import Loop
from trainkeel.engine.parts import Parts
from trainkeel.engine.session import Session
from trainkeel.engine.stepper import Stepper

log = logging.getLogger(__name__)

SECONDS_TO_SEARCH = 60.0
SKIP = "To go on without such steps, add train.on_non_finite=skip."
LOWER = "Try a lower optimizer.lr or train.clip_norm=1. debug=nans names the operation."


def raise_with_cause(parts: Parts, loop: Loop, error: NotFinite) -> NoReturn:
    """All ranks call this, as all get the same error. The loop can't be used afterwards."""
    session, step, failed = parts.session, error.step, f"{error}."
    phase = session.activity.phase
    try:
        step, cause = _go_back(session, loop, step) if parts.can_go_back else (step, LOWER)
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


def cause_in(stepper: Stepper, probe: Probe, examples: list[Example]) -> str | None:
    """None if the step's losses, outputs and gradients were all finite."""
    mine = [probe.bad_output(), probe.bad_gradient()]
    layer, parameter = stepper.runtime.peers.fold(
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


def _go_back(session: Session, failed: Loop, step: int) -> tuple[int, str]:
    """A bad gradient shows only in the next step's loss, so the step before is examined too."""
    if checkpoints := failed.saver.checkpoints:
        checkpoints.wait()
    failed.curves.bar.close()
    failed.curves.records.note_progress(failed.progress)  # the way back is found in the records
    failed.stepper.state = {}  # its memory is needed
    deadline = threading.Timer(SECONDS_TO_SEARCH, session.stop.set)
    deadline.daemon = True
    deadline.start()
    log.info(f"Looking for the cause of a NaN, for at most {SECONDS_TO_SEARCH:.0f} s.")
    with past.scratch_folder(session, session.path / ".searching") as scratch:
        route = past.set_out(session, session.path, step, step - 1, scratch)
        loop = past.follow(session, route, scratch).loop
        loop.saver.checkpoints = None
        if loop.stepper.feed.can_seek and (cause := _spoilt_by_input(loop, step)):
            return step, cause
        past.go_to(loop, step - 2)
        for suspect in range(loop.progress.step + 1, step + 1):
            if cause := _examine(loop, suspect):
                return suspect, cause
    return step, "Made again, the step is finite, so the cause isn't in the data or the state."


def _spoilt_by_input(loop: Loop, step: int) -> str | None:
    """Needs no step made, however old the checkpoint is, as its weights are known to be finite.

    A NaN that leaves the loss finite with them is one that the model expects, such as a gap.
    """
    item, examples = examples_of(loop.stepper, step)
    if not bad_inputs(examples):
        return None
    score(loop.stepper, item, examples, getattr(loop.hooks.task, "coupled_rows", False))
    return bad_inputs([e for e in examples if e.loss is None or not math.isfinite(e.loss)])


def _examine(loop: Loop, step: int) -> str | None:
    stepper = loop.stepper
    loop.evaluate_if_owed()
    item, examples = examples_of(stepper, step)
    score(stepper, item, examples, getattr(loop.hooks.task, "coupled_rows", False))
    probe = Probe(layers=True)
    try:
        with stepper.runtime.probing(stepper.state, probe):
            past.go_to(loop, step)
        stepper.read_stats()
        stepper.check_finite()
    except NotFinite:
        return cause_in(stepper, probe, examples) or f"No layer shows the cause. {LOWER}"
    return None
