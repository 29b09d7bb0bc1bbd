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
from trainkeel.engine.trainer import Trainer
from trainkeel.loggers.console import number, table
from trainkeel.rewind.diagnosis import Example, cause_in, examples_of, score
from trainkeel.rewind.replay import Replay, changed_code, go_to
from trainkeel.run.compare import read_curves

log = logging.getLogger(__name__)

MOST_EXAMPLES_SHOWN = 10


def replay_step(session: Session) -> str:
    """trainkeel/replay.py describes the job's request. Its run.dir is a scratch folder."""
    request, failed_at = session.job.request, math.inf
    source, step, until = Path(request["run"]), request["step"], request["until"]
    replay = Replay(session, source, session.path, request["since"], until)
    if replay.peers.rank == 0 and (changed := changed_code(replay.segments)):
        log.warning(f"{changed} The steps are made with the new code.")
    found: dict[str, Any] = {"step": step}
    try:
        trainer = replay.start()
        trainer.checkpoints = None
        if step:
            _examine(trainer, replay.parts.groups, request, found)
        go_to(trainer, until)
        trainer.read_stats()
    except NotFinite as error:
        log.info(f"In the replay, {error}.")
        failed_at = error.step
    except Stopped:
        raise RunError("the replay was stopped.") from None

    def report() -> str | None:
        compared, mismatch = replay.compare_curves()
        if not mismatch and max(read_curves(source), default=0) > failed_at:
            mismatch = f"step {failed_at} isn't finite, though the run went on from it."
        if not (end := max((row for row in compared if row > replay.first), default=None)):
            log.info("The run logged nothing in these steps, so the replay couldn't be checked.")
        elif not mismatch:
            loss = compared[end].get("train/loss")
            logged = f", where train/loss is {number(loss)}" if loss is not None else ""
            log.info(f"The replay reproduced the logged curves exactly, up to step {end}{logged}.")
        if request["output"]:
            write_json(Path(request["output"]), found | {"departure": mismatch, "checked_to": end})
        return mismatch

    # With no step to examine, the replay is diff's, which reads the outcome from the output.
    if (mismatch := rank_zero_call(replay.peers, "checking the replay", report)) and step:
        raise RunError(f"the replay didn't reproduce the run: {mismatch}")
    replay.stop()
    return "finished"


def _examine(trainer: Trainer, groups: Any, request: dict[str, Any], found: dict[str, Any]) -> None:
    """Makes the step, shows what was in it and adds that to `found`, even if it isn't finite."""
    step, failure = request["step"], None
    go_to(trainer, step - 1)
    trainer.evaluate_if_due()
    item, examples = examples_of(trainer, step)
    score(trainer, item, examples)
    examples.sort(key=_severity, reverse=True)
    probe = Probe(layers=request["failed_here"] or _severity(examples[0]) == math.inf)
    if request["debug"]:
        _debug(trainer.task, trainer.flush(), item.batch, examples)
    try:
        with trainer.runtime.probing(trainer.state, probe):
            go_to(trainer, step)
        trainer.read_stats()
    except NotFinite as error:
        failure = error
    norms = _by_group(probe.gradients, groups)
    found |= {"examples": [vars(example) for example in examples], "grad_norms": norms}
    shown = table({str(example): example.loss for example in examples[:MOST_EXAMPLES_SHOWN]})
    log.info(f"Step {step} has {len(examples)} examples. By loss, before its update:\n{shown}")
    if norms:
        log.info(f"The gradient's norm, before clipping:\n{table(norms)}")
    if step in trainer.skip_steps:
        log.info("The step is in train.skip_steps, so it made no update.")
    elif probe.layers and (cause := cause_in(trainer.peers, probe, examples)):
        log.info(cause)
    if failure:
        raise failure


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
