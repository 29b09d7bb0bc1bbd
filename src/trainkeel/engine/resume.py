"""Where an attempt starts: from a checkpoint, from another run's weights, or from nothing."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.rng import seed_for_building
from trainkeel.data.source import Data
from trainkeel.engine.progress import Progress
from trainkeel.engine.runtime import Runtime
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import read_result, read_setup
from trainkeel.run.weights import matching_weights
from trainkeel.task import State, Task

if TYPE_CHECKING:
    from trainkeel.engine.parts import Parts

log = logging.getLogger(__name__)


@dataclass
class Start:
    progress: Progress = field(default_factory=Progress)
    damaged: dict[int, str] = field(default_factory=dict)  # newer checkpoints, to be set aside
    problem: str | None = None  # why the run can't go on
    best_since: int = 0  # the first step whose evaluation may be the best


def find_start(checkpoints: Checkpoints | None, result: dict[str, Any], evaluates: bool) -> Start:
    """`result` is result.json as the last attempt left it. A remote's checkpoint is downloaded."""
    committed, finished = result.get("checkpoint"), result.get("status") == "finished"
    if checkpoints is None:
        if committed or finished:
            raise UsageError(
                "With checkpointer=none this run would start again, and lose what it has. "
                "Use a new run.dir, with run.init_from to keep the weights."
            )
        return Start()
    if (trusted := result.get("trusted_step")) is not None and (committed or 0) > trusted:
        committed = None  # train.verify_every has found a faulty device since
    step, damaged = checkpoints.latest_valid(trusted)
    if step is not None:
        if committed and committed > step and committed not in damaged:
            log.warning(f"Checkpoint {committed} was committed, but it or its manifest has gone.")
        progress = Progress.unpack(checkpoints.read_progress(step))
        if progress.evaluation_owed and not evaluates:
            progress.evaluation_owed = False
            if result.get("metrics_step") == step:  # it was made after the save, and won't be again
                progress.metrics, progress.best = result["metrics"], result["best"]
                progress.metrics_step = step
        return Start(progress, damaged)
    found = "".join(f"\n  {checkpoints.path(s)}: {what}" for s, what in damaged.items())
    if finished:  # and it stays so
        raise UsageError(
            f"This run has no whole checkpoint to go on from.{found}\n"
            "Use a new run.dir, with run.init_from to keep the weights."
        )
    if trusted is not None and not committed:
        return Start(damaged=damaged)
    if damaged or committed:
        return Start(
            problem=f"no checkpoint of this run is whole: all are damaged or missing.{found}\n"
            "Put one back from a copy, or start again in a new run.dir."
        )
    return Start()


def starting_state(
    parts: "Parts", task: Task, data: Data, checkpoints: Checkpoints | None, progress: Progress
) -> State:
    runtime = parts.runtime
    seed_for_building(parts.config.seed, "init")
    state = runtime.init(task)
    if parts.groups:
        parts.groups.check()
    if checkpoints and progress.step:
        check_shapes(progress.shapes, runtime, state)
        return checkpoints.restore(progress.step, state)
    progress.shapes = shapes_of(runtime, state)
    if source := parts.config.run.init_from:
        state = _init_from(parts, Path(source).expanduser(), state)
        _warn_of_other_meanings(Path(source).expanduser(), data)
        state = getattr(task, "after_init_from", lambda same: same)(state)
    return state


def check_shapes(
    saved: dict[str, tuple[int, ...]],
    runtime: Runtime,
    state: State,
    fix: str = "start a new run with run.init_from",
) -> None:
    shapes = shapes_of(runtime, state)
    if odd := [name for name in sorted({*saved, *shapes}) if saved.get(name) != shapes.get(name)]:
        raise UsageError(
            f"The saved weights don't fit this model: {odd[0]} was {saved.get(odd[0], 'absent')}, "
            f"and is now {shapes.get(odd[0], 'absent')}. To keep those that fit, {fix}."
        )


def shapes_of(runtime: Runtime, state: State) -> dict[str, tuple[int, ...]]:
    return {name: tuple(array.shape) for name, array in runtime.arrays.parameters(state).items()}


def _init_from(parts: "Parts", source: Path, state: State) -> State:
    runtime = parts.runtime
    file = source / "model.safetensors" if source.is_dir() else source
    # A run that was extended and hasn't finished again has newer weights than its export.
    unfinished = source.is_dir() and not (
        file.exists() and read_result(source).get("status") == "finished"
    )
    checkpoints = parts.checkpoints(source) if unfinished else None
    if unfinished and not checkpoints and any(source.glob("checkpoints/*")):
        raise UsageError(
            f"run.init_from: {source} has no final weights, and checkpointer=none can't read its "
            "checkpoints. Leave checkpointer=none out, or name a .safetensors file."
        )
    if checkpoints and checkpoints.steps():
        step, damaged = checkpoints.latest_valid()
        if step is None or damaged:
            raise RunError(f"run.init_from: checkpoints in {source} are damaged: {damaged}")
        fix = "let that run finish, or name its best.safetensors"
        check_shapes(checkpoints.read_progress(step)["shapes"], runtime, state, fix)
        log.info(f"Starting from the weights in {checkpoints.path(step)}.")
        return state | checkpoints.restore(step, {"model": state["model"]})
    weights = matching_weights(
        file, runtime.arrays.parameters(state), runtime.arrays.weight_aliases(state)
    )
    log.info(f"Starting from {len(weights)} arrays in {file}.")
    return runtime.arrays.load_weights(state, weights)


def _warn_of_other_meanings(source: Path, data: Data) -> None:
    """Weights of the right shape may still stand for other inputs or classes."""
    if not (source.is_dir() and (setup := read_setup(source))):
        return
    spec, derived = setup[1]["spec"], setup[1]["derived"] or {}
    for what, before, now in (
        ("input", derived.get("columns"), (data.derived or {}).get("columns")),
        ("class", spec["class_names"], data.class_names),
    ):
        for number, (old, new) in enumerate(zip(before or [], now or [], strict=False)):
            if old != new:
                log.warning(
                    f"run.init_from: {what} {number} was {old!r} in {source}, and is now {new!r}. "
                    "Weights are taken by position, so they must learn this anew."
                )
                break
