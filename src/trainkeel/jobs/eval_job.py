"""eval.py: one checkpoint of a run, evaluated without disturbing a job that is still training."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.base.errors import RunError, Stopped, UsageError
from trainkeel.base.files import check_output, write_json
from trainkeel.base.rng import seed_for_building
from trainkeel.cluster.collective import assert_same, rank_zero_call
from trainkeel.config.schema import EvalConfig
from trainkeel.data.inspection import inspect_data
from trainkeel.data.reading import read
from trainkeel.data.record import data_record, spec_from
from trainkeel.data.source import Data, DataSpec
from trainkeel.data.stream import Stream
from trainkeel.engine.parts import Parts
from trainkeel.engine.resume import check_shapes
from trainkeel.engine.session import Session
from trainkeel.loggers.console import table
from trainkeel.remote.checkpoints import FetchingCheckpoints
from trainkeel.remote.location import Location
from trainkeel.remote.records import check_not_moved_on
from trainkeel.run import exports, user_code
from trainkeel.run.attempts import read_attempts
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
    saved, record = read_run(session)
    spec, data = spec_from(record), parts.data(record["derived"])
    found = inspect_data(data)
    check_examples(spec, found, data)
    sets = data_record(data, found)["sets"]
    assert_same(peers, "the data", sets)
    if (trained := record["sets"]["train"])["fingerprint"] and sets["train"] != trained:
        _check_paths(saved["data"], session.job.config["data"])
    if session.job.config["data"] == saved["data"] and sets != record["sets"]:
        log.warning("The data's contents have changed since this run was trained.")

    evaluation = parts.evaluation(data, spec.num_classes)
    state, step = load_model(parts, spec)
    try:
        with one_evaluation():
            metrics = evaluation.run(state, step).metrics
    except Stopped:
        return "preempted"
    if output and peers.rank == 0:
        write_json(output, {"step": step, "metrics": metrics})
    log.info(f"Step {step} of {session.path}:\n{table(metrics)}")
    return "finished"


def read_run(session: Session) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the config and the data record that the run saved."""
    setup = rank_zero_call(session.peers, "reading the run", lambda: read_setup(session.path))
    if not setup:
        raise UsageError(f"{session.path / 'data.json'} is missing. Put it back.")
    if setup[0]["backend"]["_target_"] != session.config.backend.target:
        raise UsageError("A run is evaluated on the backend that trained it. Leave backend out.")
    return setup


def load_model(parts: Parts, spec: DataSpec) -> tuple[State, int]:
    """Returns a state with the weights that `checkpoint` names, and their step."""
    session, config = parts.session, parts.config
    assert isinstance(config, EvalConfig)
    task = parts.task(parts.setup(spec, steps=1))
    seed_for_building(config.seed, "init")
    blank = session.runtime.init(task, model_only=True)
    state, step = _load(session, config, parts.checkpoints(session.path), blank)
    session.activity.step = step
    if session.peers.rank == 0:
        _warn_of_changed_code(session.path)
    return state, step


def _warn_of_changed_code(run: Path) -> None:
    attempts = read_attempts(run).values()
    code = {name: digest for each in attempts for name, digest in each.get("code", {}).items()}
    if changed := user_code.changed_since(code):
        log.warning(
            f"The code has changed since this run was trained: {', '.join(changed)}. The new code "
            f"is used. The run's is in {run}/attempts/*.code.txt."
        )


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


def _load(
    session: Session, config: EvalConfig, checkpoints: Checkpoints | None, state: State
) -> tuple[State, int]:
    if checkpoints and (url := config.run.remote):
        checkpoints = _with_remote(checkpoints, url)
    result = rank_zero_call(session.peers, "reading the run", lambda: read_result(session.path))
    wanted, recorded = config.checkpoint, exports.recorded(session.path, result)
    if wanted == "best" and not result.get("best"):
        raise UsageError("This run has no evaluation yet, so no best step. Use checkpoint=last.")
    # The best weights may be a hook's, such as an average, which no checkpoint's model has.
    if wanted == "best" and checkpoints and not result["best"].get("weights"):
        steps = rank_zero_call(session.peers, "listing checkpoints", checkpoints.known_steps)
        best = result["best"]["step"]
        if "best" not in recorded or (best in steps and not checkpoints.damage(best)):
            wanted = best
    if checkpoints is None and wanted in ("last", result.get("step")):
        wanted = "model"
    if checkpoints is None or (isinstance(wanted, str) and wanted != "last"):
        return _load_export(session, recorded, str(wanted), state)
    for tries_left in reversed(range(TRIES)):
        step = None
        try:
            step = _choose(session, checkpoints, wanted)
            check_shapes(checkpoints.read_progress(step)["shapes"], session.runtime, state)
            return checkpoints.restore(step, state), step
        except Exception:
            pruned = step is not None and not checkpoints.path(step).exists()
            if not (pruned and tries_left and session.peers.size == 1):
                raise
    raise AssertionError("unreachable")


def _with_remote(local: Checkpoints, url: str) -> Checkpoints:
    try:
        remote = Location(url)
        with remote.reaching():
            check_not_moved_on(remote, local.root.parent)
            return FetchingCheckpoints(local, remote, local.owns_local_dir)
    except UsageError as error:
        if not local.steps() or local.peers.size > 1:
            raise
        log.warning(f"{error} Only local checkpoints are considered.")
        return local


def _choose(session: Session, checkpoints: Checkpoints, wanted: str | int) -> int:
    if wanted == "last":
        step, damaged = checkpoints.latest_valid()
        for number, problem in damaged.items():
            log.warning(f"{checkpoints.path(number)} is damaged ({problem}), and was skipped.")
        if step is None:
            kind = RunError if damaged else UsageError
            raise kind(f"{session.path} has no whole checkpoint to evaluate.")
        return step
    steps = rank_zero_call(session.peers, "listing checkpoints", checkpoints.known_steps)
    if (step := int(wanted)) not in steps:
        raise UsageError(f"{session.path} has no checkpoint {step}. It has {sorted(steps)}.")
    if damage := checkpoints.damage(step):
        raise RunError(f"{checkpoints.path(step)} is damaged ({damage}).")
    return step


def _load_export(
    session: Session, recorded: exports.Recorded, name: str, state: State
) -> tuple[State, int]:
    if name not in recorded:
        raise UsageError(
            f"{session.path} kept no weights for checkpoint={name}. Its exports are "
            f"{', '.join(recorded) or 'none so far'}; last, best or a step names a checkpoint."
        )
    path, step = exports.path_of(session.path, name), recorded[name]["step"]

    def is_as_recorded() -> bool:
        if (url := session.config.run.remote) and not path.exists():
            with (remote := Location(url)).reaching():
                remote.download(path.name, path)
        return exports.is_as_recorded(session.path, name, recorded)

    if not rank_zero_call(session.peers, "verifying the export", is_as_recorded):
        raise UsageError(f"{path} isn't the file that the run wrote at step {step}. Put that back.")
    arrays = session.runtime.arrays.parameters(state)
    weights = matching_weights(path, arrays, session.runtime.arrays.weight_aliases(state))
    check_shapes({k: v.shape for k, v in weights.items() if k in arrays}, session.runtime, state)
    return session.runtime.arrays.load_weights(state, weights), step
