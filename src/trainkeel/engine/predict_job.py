"""trainkeel predict: an evaluation of examples that have no labels, whose rows go to a file.

The task's eval step gets stand-ins for the labels, so a task needs no second method to predict.
"""

import inspect
import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from hydra.utils import get_object

from trainkeel.base.errors import Stopped, UsageError
from trainkeel.cluster import merging
from trainkeel.cluster.collective import assert_same, rank_zero_call
from trainkeel.config.schema import PredictConfig
from trainkeel.data.batches import Item
from trainkeel.data.inspection import inspect_data
from trainkeel.data.opening import open_data
from trainkeel.data.record import data_record, spec_from
from trainkeel.data.source import Data, DataSpec
from trainkeel.engine import prediction_file
from trainkeel.engine.eval_job import check_examples, load_model, read_run
from trainkeel.engine.parts import Parts
from trainkeel.engine.session import Session
from trainkeel.run.weights import digest_weights
from trainkeel.safety.resumable_pass import one_evaluation
from trainkeel.stats import Predictions, Stats

log = logging.getLogger(__name__)


def predict(session: Session) -> str:
    config, peers, runtime = session.config, session.peers, session.runtime
    assert isinstance(config, PredictConfig)
    parts, output = Parts(session), Path(config.output).expanduser()
    prediction_file.check(output, Path(config.input).expanduser())
    _, record = read_run(session)
    spec = spec_from(record)
    data = replace(_open(session, config, record["derived"]), class_names=spec.class_names)
    found = inspect_data(data)
    missing = spec.shapes.keys() - found.shapes.keys()
    given = {key: shape for key, shape in spec.shapes.items() if key not in missing}
    check_examples(replace(spec, shapes=given), found, data)
    assert_same(peers, "the data", data_record(data, found)["sets"])

    evaluation = parts.evaluation(data, spec.num_classes)
    state, step = load_model(parts, spec)
    evaluator, weights = evaluation.evaluator, digest_weights(runtime.weights(state))
    # The progress goes beside the output, since the run folder may be read-only or uploaded.
    evaluator.folder = folder = output.with_name(f".{output.name}.progress")
    with runtime.evaluating(state) as eval_step:
        step_on = partial(
            _predictions, partial(evaluation.step_on, eval_step, step, "input"), spec, missing
        )
        item = evaluation.first_item(data.eval)
        _check_task(merging.gather([step_on(item, 0), step_on(item, 0, 1)], peers), missing)
        try:
            with one_evaluation():  # so that the progress lasts until the file is written
                evaluator.run(step_on, data.eval, weights, "input", step, evaluation.identity)
                write = partial(prediction_file.write, evaluator.latest_folder, output)
                count = rank_zero_call(peers, "writing the predictions", write)
        except Stopped:
            return "preempted"
    if peers.rank == 0:
        shutil.rmtree(folder)
    log.info(f"Wrote {count:,} predictions to {output}, with the weights of step {step}.")
    return "finished"


def _open(session: Session, config: PredictConfig, derived: dict[str, Any]) -> Data:
    node = config.data.model_dump(by_alias=True, exclude_unset=True)
    if "predict_path" not in inspect.signature(get_object(config.data.target)).parameters:
        if not config.input.endswith((".npy", ".npz")):
            raise UsageError(
                f"{config.data.target} can't read {config.input}. Give an .npy file of the model's "
                "inputs, or give that builder a predict_path argument: see docs/predict.md."
            )
        node = {"_target_": "trainkeel.data.readers.arrays.arrays", "path": config.input}
        node["keep_dtypes"] = config.data.keep_dtypes
    node["predict_path"] = config.input
    return open_data(node, derived, session.peers, session.on_failure, config.seed)


def _predictions(
    step_on: Callable[[Item, int], Stats],
    spec: DataSpec,
    missing: set[str],
    item: Item,
    number: int,
    stand_in: int = 0,
) -> Stats:
    """Keeps only the columns that are named as predictions, since others may rest on a label."""
    rows = len(item.batch["mask"])
    labels = {k: np.full((rows, *spec.shapes[k]), stand_in, spec.dtypes[k]) for k in missing}
    return {
        name: stat
        for name, stat in sorted(step_on(item._replace(batch=item.batch | labels), number).items())
        if isinstance(stat, Predictions) and prediction_file.is_predicted(name)
    }


def _check_task(trials: list[Stats], missing: set[str]) -> None:
    """The trials are of one batch, with different stand-ins."""
    if "prediction" not in trials[0]:
        raise UsageError(
            'This task gives no predictions. Add "prediction": Predictions(values, batch["mask"]) '
            "to the stats of its metrics or eval_step: see docs/predict.md."
        )
    for name, stat in trials[0].items():
        same = np.allclose(stat.values, trials[1][name].values, 1e-2, 1e-3, equal_nan=True)
        if missing and not same:  # not by bits, since a GPU's kernels may not repeat
            raise UsageError(
                f"The task's {name} depends on {' or '.join(sorted(missing))}, which the input "
                "lacks. Compute it from the inputs alone."
            )
