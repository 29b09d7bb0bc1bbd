"""eval.py: one checkpoint of a run, evaluated without disturbing a job that is still training."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.base.errors import RunError, Stopped, UsageError
from trainkeel.base.files import check_output, write_json
from trainkeel.base.rng import seed_for_building
from trainkeel.cluster.collective import assert_same, rank_zero_call
from trainkeel.config.schema import EvalConfig
from trainkeel.data.inspection import data_record, inspect_data, spec_from
from trainkeel.data.reading import read
from trainkeel.data.source import Data, DataSpec
from trainkeel.data.stream import Stream
from trainkeel.engine.evaluation import Scores
from trainkeel.engine.hook_state import restore_for_evaluation
from trainkeel.engine.hooks import Hook
from trainkeel.engine.parts import Parts
from trainkeel.engine.resume import check_shapes
from trainkeel.engine.saved_attributes import SavedAttributes
from trainkeel.engine.session import Session
from trainkeel.jobs.follow_job import Follower
from trainkeel.loggers.console import table
from trainkeel.remote.location import Location
from trainkeel.remote.mirror import fetching
from trainkeel.run import exports, user_code
from trainkeel.run.attempts import read_attempts, recorded_code
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import read_result, read_setup
from trainkeel.run.weights import matching_weights
from trainkeel.safety.resumable_pass import one_evaluation
from trainkeel.task import State

log = logging.getLogger(__name__)

TRIES = 5  # a live job may prune the checkpoint that is being read


def evaluate(session: Session, parts: Parts | None = None) -> str:
    parts = parts or Parts(session)
    config, peers = session.config, session.peers
    assert isinstance(config, EvalConfig)
    output = Path(config.output).expanduser() if config.output else None
    if output:
        check_output(output, "output=", holds="metrics")
    if config.evaluator.predictions and peers.rank == 0 and not os.access(session.path, os.W_OK):
        raise UsageError(
            f"evaluator.predictions=true writes to {session.path}, which is read-only. Set it to "
            "false, or use trainkeel predict."
        )
    saved, record = read_run(parts)
    spec, data = spec_from(record), parts.data(record["derived"])
    found = inspect_data(data)
    check_examples(spec, found, data)
    sets = data_record(data, found)["sets"]
    assert_same(peers, "the data", sets)
    if (trained := record["sets"]["train"])["fingerprint"] and sets["train"] != trained:
        _check_paths(saved["data"], session.job.config["data"])
    if session.job.config["data"] == saved["data"] and sets != record["sets"]:
        log.warning("The data's contents have changed since this run was trained.")

    if config.follow:
        return _follow(parts, spec, data, saved, sets)
    evaluation = parts.evaluation(data, spec.num_classes)
    state, step = load_model(parts, spec, config.checkpoint)
    try:
        with one_evaluation():
            metrics = evaluation.run(state, step).metrics
    except Stopped:
        return "preempted"
    if output and peers.rank == 0:
        write_json(output, {"step": step, "metrics": metrics})
    log.info(f"Step {step} of {session.path}:\n{table(metrics)}")
    return "finished"


def load_module(session: Session) -> Any:
    """For `Run.model`. It opens no data."""
    parts = Parts(session)
    assert isinstance(session.config, EvalConfig)
    if session.runtime.jobs:
        raise UsageError("A run of backend.config has no task's model. Load it with Kauldron.")
    state, _ = load_model(parts, spec_from(read_run(parts)[1]), session.config.checkpoint)
    return session.runtime.module(state)


def read_run(parts: Parts) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the config and the data record that the run saved."""
    run = parts.session.path
    if not (setup := rank_zero_call(parts.peers, "reading the run", lambda: read_setup(run))):
        raise UsageError(f"{run / 'data.json'} is missing. Put it back.")
    if setup[0]["backend"]["_target_"] != parts.config.backend.target:
        raise UsageError("A run is evaluated on the backend that trained it. Leave backend out.")
    return setup


def load_model(parts: Parts, spec: DataSpec, wanted: str | int) -> tuple[State, int]:
    """Returns a state with the weights that checkpoint=`wanted` names, and their step."""
    runtime, peers = parts.runtime, parts.peers
    run, url = parts.session.path, parts.config.run.remote
    state, attributes = _build_model(parts, spec)
    if (checkpoints := parts.checkpoints(run)) and url:
        checkpoints = _with_remote(checkpoints, url)
    result = rank_zero_call(peers, "reading the run", lambda: read_result(run))
    recorded, best = exports.recorded(run, result), result.get("best") or {}
    if wanted == "best" and not best:
        raise UsageError("This run has no evaluation yet, so no best step. Use checkpoint=last.")
    # The best weights may be a hook's, such as an average, which no checkpoint's model has.
    if wanted == "best" and checkpoints and not best.get("weights"):
        is_whole = checkpoints.has_whole(best["step"])
        wanted = best["step"] if is_whole or "best" not in recorded else wanted
    if checkpoints and (wanted == "last" or isinstance(wanted, int)):
        step = _choose_and_restore(parts, checkpoints, wanted, state, attributes)
    else:
        name = "model" if wanted in ("last", result.get("step")) else str(wanted)
        file = rank_zero_call(peers, "the export", lambda: _find_export(run, recorded, name, url))
        arrays, step = runtime.arrays.parameters(state), recorded[name]["step"]
        weights = matching_weights(run / file, arrays, runtime.arrays.weight_aliases(state))
        check_shapes({k: v.shape for k, v in weights.items() if k in arrays}, runtime, state)
        state |= runtime.arrays.load_weights(state, weights)
        if checkpoints and checkpoints.has_whole(step):
            restore_for_evaluation(attributes, parts.config, runtime, state, checkpoints, step)
        else:
            log.info(f"Step {step} has no checkpoint, so plain attributes stay as they are built.")
    parts.session.activity.step = step
    return state, step


def _follow(
    parts: Parts, spec: DataSpec, data: Data, saved: dict[str, Any], sets: dict[str, Any]
) -> str:
    state, attributes = _build_model(parts, spec)
    follower = Follower(parts, saved, sets)
    # In the run's own evals/, the job could take up a pass that this one had begun.
    parts.session = replace(parts.session, path=follower.folder)
    evaluation = parts.evaluation(data, spec.num_classes)

    def score(checkpoints: Checkpoints, step: int) -> Scores:
        put_back = attributes.snapshot()  # so that each is scored as if it were the first
        _restore(parts, checkpoints, step, state, attributes)
        with one_evaluation():
            scores = evaluation.run(state, step)
        put_back()
        return scores

    return follower.follow(score)


def _build_model(parts: Parts, spec: DataSpec) -> tuple[State, SavedAttributes]:
    """The attributes are those of this very dict, so weights are loaded into it in place."""
    run, task = parts.session.path, parts.task(parts.setup(spec, steps=1))
    seed_for_building(parts.config.seed, "init")
    state = parts.runtime.init(task, model_only=True)
    changed = parts.peers.rank == 0 and user_code.changed_since(recorded_code(read_attempts(run)))
    if changed:
        log.warning(
            f"The code has changed since this run was trained: {', '.join(changed)}. The new code "
            f"is used. The run's is in {run}/attempts/*.code.txt."
        )
    hooks = [Hook("task", task, parts.config.task, frozenset())]
    return state, SavedAttributes(hooks, lambda: state)


def check_examples(trained: DataSpec, found: DataSpec, data: Data) -> None:
    if found.shapes != trained.shapes:
        raise UsageError(
            f"The run's examples have shapes {trained.shapes}; these have {found.shapes}."
        )
    before, now = trained.dtypes.get("inputs"), found.dtypes.get("inputs")
    if (before == "uint8") != (now == "uint8"):
        raise UsageError(
            f"The run's inputs are {before}; these are {now}. Only uint8 is scaled as pixels, so "
            f"save them as {before}, on the scale of the training set."
        )
    for name, source in data.eval_sets.items():  # only a warning, as augment may change the type
        inputs = (source.example if isinstance(source, Stream) else read(source, [0])).get("inputs")
        if isinstance(inputs, np.ndarray) and (before == "uint8") != (inputs.dtype == "uint8"):
            log.warning(
                f"The run's inputs are {before}, and the {name} set's are {inputs.dtype}. Only "
                "uint8 is scaled as pixels: check that both are on one scale."
            )


def _check_paths(saved: dict[str, Any], now: dict[str, Any]) -> None:
    """For a training set that isn't the run's. A reader would evaluate a part of it, or none."""
    if "eval_path" not in now or now.get("path") in (saved.get("path"), now["eval_path"]):
        return
    if now["eval_path"] in (None, saved.get("eval_path")):
        raise UsageError(
            f"data.path={now.get('path')} isn't what this run was trained on. To evaluate on it, "
            "give it as data.eval_path. Where the training data is gone, give it as both."
        )


def _with_remote(local: Checkpoints, url: str) -> Checkpoints:
    try:
        return fetching(local, url)
    except UsageError as error:
        if not local.steps() or local.peers.size > 1:
            raise
        log.warning(f"{error} Only local checkpoints are considered.")
        return local


def _restore(
    parts: Parts, checkpoints: Checkpoints, step: int, state: State, attributes: SavedAttributes
) -> None:
    check_shapes(checkpoints.read_progress(step)["shapes"], parts.runtime, state)
    state |= checkpoints.restore(step, state)
    restore_for_evaluation(attributes, parts.config, parts.runtime, state, checkpoints, step)


def _choose_and_restore(
    parts: Parts,
    checkpoints: Checkpoints,
    wanted: str | int,
    state: State,
    attributes: SavedAttributes,
    tries: int = TRIES,
) -> int:
    step = _choose(checkpoints, wanted)
    try:
        _restore(parts, checkpoints, step, state, attributes)
        return step
    except Exception:
        if checkpoints.path(step).exists() or tries == 1 or parts.peers.size > 1:
            raise
    return _choose_and_restore(parts, checkpoints, wanted, state, attributes, tries - 1)


def _choose(checkpoints: Checkpoints, wanted: str | int) -> int:
    run = checkpoints.run
    if wanted == "last":
        step, damaged = checkpoints.latest_valid()
        for number, problem in damaged.items():
            log.warning(f"{checkpoints.path(number)} is damaged ({problem}), and was skipped.")
        if step is None:
            raise (RunError if damaged else UsageError)(f"{run} has no whole checkpoint.")
        return step
    steps = rank_zero_call(checkpoints.peers, "listing checkpoints", checkpoints.known_steps)
    if (step := int(wanted)) not in steps:
        raise UsageError(f"{run} has no checkpoint {step}. It has {sorted(steps)}.")
    if damage := checkpoints.damage(step):
        raise RunError(f"{checkpoints.path(step)} is damaged ({damage}).")
    return step


def _find_export(run: Path, recorded: exports.Recorded, name: str, url: str | None) -> str:
    """Returns the name of the file, once it is here and verified."""
    if name not in recorded:
        raise UsageError(
            f"{run} kept no weights for checkpoint={name}. Its exports are "
            f"{', '.join(recorded) or 'none so far'}; last, best or a step names a checkpoint."
        )
    path, step = exports.path_of(run, name), recorded[name]["step"]
    if url and not path.exists():
        with (remote := Location(url)).reaching():
            remote.download(path.name, path)
    if not exports.is_as_recorded(run, name, recorded):
        raise UsageError(f"{path} isn't the file that the run wrote at step {step}. Put that back.")
    return path.name
