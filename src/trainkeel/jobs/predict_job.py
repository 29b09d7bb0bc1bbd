"""trainkeel predict: an evaluation of examples that have no labels, whose rows go to a file.

The task's eval step gets stand-ins for the labels, so a task needs no second method to predict.
"""

import csv
import inspect
import json
import logging
import os
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from hydra.utils import get_object

from trainkeel.base.errors import Stopped, UsageError
from trainkeel.base.files import replacing
from trainkeel.base.tree import leaves
from trainkeel.cluster import merging
from trainkeel.cluster.collective import assert_same, rank_zero_call
from trainkeel.config.schema import PredictConfig
from trainkeel.data.batches import Item
from trainkeel.data.inspection import data_record, inspect_data, spec_from
from trainkeel.data.opening import open_data
from trainkeel.engine.parts import Parts
from trainkeel.engine.session import Session
from trainkeel.jobs.eval_job import check_examples, load_model, read_run
from trainkeel.loggers.csv import csv_line
from trainkeel.run.weights import digest_weights
from trainkeel.safety.evaluator import is_column
from trainkeel.safety.resumable_pass import one_evaluation
from trainkeel.stats import Stats

log = logging.getLogger(__name__)


def predict(session: Session) -> str:
    config, peers, runtime = session.config, session.peers, session.runtime
    assert isinstance(config, PredictConfig)
    parts, output = Parts(session), Path(config.output).expanduser()
    _check_paths(output, Path(config.input).expanduser())
    _, record = read_run(parts)
    spec = spec_from(record)
    data = open_data(_data_node(config), record["derived"], peers, session.on_failure, config.seed)
    data = replace(data, class_names=spec.class_names, derived=record["derived"])
    found = inspect_data(data)
    missing = spec.shapes.keys() - found.shapes.keys()
    given = {key: shape for key, shape in spec.shapes.items() if key not in missing}
    check_examples(replace(spec, shapes=given), found, data)
    assert_same(peers, "the data", data_record(data, found)["sets"])

    evaluation = parts.evaluation(data, spec.num_classes)
    state, step = load_model(parts, spec, config.checkpoint)
    evaluator, weights = evaluation.evaluator, digest_weights(runtime.arrays.weights(state))
    # The progress goes beside the output, since the run folder may be read-only or uploaded.
    evaluator.folder = folder = output.with_name(f".{output.name}.progress")
    with runtime.evaluating(state) as eval_step:

        def step_on(item: Item, number: int, stand_in: int = 0) -> Stats:
            """Keeps only what is named as a prediction, since other columns may rest on a label."""
            rows = len(item.batch["mask"])
            fill = {k: np.full((rows, *spec.shapes[k]), stand_in, spec.dtypes[k]) for k in missing}
            item = item._replace(batch=item.batch | fill)
            stats = sorted(evaluation.step_on(eval_step, step, "input", item, number).items())
            return {k: v for k, v in stats if is_column(v) and _is_predicted(k)}

        item = evaluation.first_item(data.eval)
        trials = merging.gather([step_on(item, 0), step_on(item, 0, 1)], peers)
        _check_task(trials, missing)
        columns = {*trials[0], *(item.texts or ())}
        rank_zero_call(peers, "reading the output", lambda: _check_replaceable(output, columns))
        try:
            with one_evaluation():  # so that the progress lasts until the file is written
                evaluator.run(step_on, data.eval, weights, "input", step, evaluation.identity)
                write = partial(_write, evaluator.latest_folder, output, columns)
                count = rank_zero_call(peers, "writing the predictions", write)
        except Stopped:
            return "preempted"
    if peers.rank == 0:
        shutil.rmtree(folder)
    log.info(f"Wrote {count:,} predictions to {output}, with the weights of step {step}.")
    return "finished"


def _check_paths(output: Path, input: Path) -> None:
    if not input.exists():
        raise UsageError(f"input={input} doesn't exist.")
    if output.suffix.lower() not in (".csv", ".jsonl"):
        raise UsageError(f"output={output} must end in .csv or .jsonl.")
    folder = next(parent for parent in output.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"Can't write in {folder}. Name another output.")
    if output.exists() and output.samefile(input):
        raise UsageError(f"output={output} is the input. Name a new file.")


def _data_node(config: PredictConfig) -> dict[str, Any]:
    node = config.data.model_dump(by_alias=True, exclude_unset=True)
    if "predict_path" not in inspect.signature(get_object(config.data.target)).parameters:
        if not config.input.endswith((".npy", ".npz")):
            raise UsageError(
                f"{config.data.target} can't read {config.input}. Give an .npy file of the model's "
                "inputs, or give that builder a predict_path argument: see docs/predict.md."
            )
        node = {key: node[key] for key in ("keep_dtypes", "refuse_nan") if key in node}
        node |= {"_target_": "trainkeel.data.readers.arrays.arrays", "path": config.input}
        node.setdefault("refuse_nan", True)
    return node | {"predict_path": config.input}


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


def _is_predicted(column: str) -> bool:
    return column.startswith(("prediction", "probability"))


def _check_replaceable(output: Path, columns: set[str]) -> None:
    """Refuses a file that has, in any row, a column that predict wouldn't write."""
    if not output.exists():
        return
    ours = {"row", "file", "prediction", "probability", *columns, *(f"data.{c}" for c in columns)}
    try:
        with output.open(encoding="utf-8", newline="") as file:
            if output.suffix.lower() == ".jsonl":
                found = {key for line in file for key in json.loads(line)}
            else:  # a cell past the header's end has the key None
                found = {str(key) for row in csv.DictReader(file) for key in row}
    except (OSError, ValueError, TypeError, csv.Error):
        found = {"unreadable"}
    found = {name if name in ours else re.sub(r"(_\d+)+$", "", name) for name in found}
    if output.stat().st_size and not ("prediction" in found and found <= ours):
        raise UsageError(f"output={output} holds more than predictions. Name a new file.")


def _write(evaluated: Path | None, output: Path, columns: set[str]) -> int:
    """Converts the predictions.jsonl in the folder `evaluated`. Returns the number of rows."""
    assert evaluated
    _check_replaceable(output, columns)  # again, since a long job leaves time to edit it
    if output.exists():
        log.info(f"Replacing the earlier predictions in {output}.")
    lines, header, undefined = (evaluated / "predictions.jsonl").open("rb"), None, 0
    with lines, replacing(output) as draft, draft.open("wb") as file:
        for number, found in enumerate(map(json.loads, lines), 1):
            row: dict = {"file": found["file"]} if "file" in found else {"row": number}
            row |= {k: found[k] for k in sorted(found, key=_is_predicted) if k != "index"}
            if row.get("probability", 0) is None:  # the largest of NaNs is no class
                row["prediction"] = None
            cells = {"_".join(map(str, path)): value for path, value in leaves(row)}
            undefined += None in cells.values()
            if output.suffix.lower() == ".jsonl":
                file.write(f"{json.dumps(row)}\n".encode())
                continue
            if header is None:
                file.write(csv_line(header := list(cells)))
            if header != list(cells):
                raise UsageError("The predictions vary in length. Name an output in .jsonl.")
            file.write(csv_line(cells.values()))
    if undefined:
        log.warning(f"{undefined:,} of the predictions aren't finite. Check the input for NaN.")
    return number
