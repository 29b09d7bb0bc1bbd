"""trainkeel predict, judged by NumPy on the exported weights."""

import csv
import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import PLAIN, ROOT, Run, python
from tests.samples.sources import Blobs
from trainkeel import UsageError
from trainkeel.base.faults import Fault
from trainkeel.jobs.predict_job import _check_replaceable, _write

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

OWN = (
    *(*PLAIN, "task._target_=tests.samples.predicting.Scores"),
    *("~data", "+data._target_=tests.samples.predicting.blobs_or_file"),
)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def new(tmp_path):
    np.save(tmp_path / "new.npy", Blobs(301, seed=3).inputs)
    return tmp_path / "new.npy"


def test_a_task_of_ones_own_continues_after_a_kill(new, shared_run, tmp_path):
    run, out = shared_run(*OWN), tmp_path / "out" / "scores.csv"
    run.predict(new, out, fault=Fault("SIGKILL", "evaluation", 8), code=-9)
    assert not out.exists()
    output = run.predict(new, out, "cluster.processes=2").output
    assert "Continuing the evaluation of input after batch" in output

    found = read_csv(out)
    assert list(found[0]) == ["row", *(f"prediction_{i}" for i in range(4))]
    scores = np.load(new) @ load_file(run.dir / "model.safetensors")["kernel"]
    table = [[float(cell) for cell in row.values()] for row in found]
    np.testing.assert_allclose(table, np.c_[np.arange(1, 302), scores], atol=1e-9)
    assert list(out.parent.iterdir()) == [out]


def test_a_change_of_the_input_starts_again_and_nan_is_reported(new, shared_run, tmp_path):
    run, out = shared_run(*OWN), tmp_path / "out.jsonl"
    output = run.predict(new, out, fault=Fault("SIGTERM", "evaluation", 8), code=75).output
    assert f"-m trainkeel predict ++input={new} ++output={out}" in output and not out.exists()
    inputs = np.load(new)
    inputs[5] = np.nan
    np.save(new, inputs)
    out.write_text('{"row": 1, "prediction": 0}\n')
    output = run.predict(new, out).output
    assert "1 of the predictions aren't finite" in output
    assert "Replacing the earlier predictions" in output and len(read_jsonl(out)) == 301
    assert read_jsonl(out)[5] == {"row": 6, "prediction": [None] * 4}


def test_a_nan_in_arrays_is_refused_and_changed_code_is_named(new, tmp_path):
    (code := tmp_path / "mine.py").write_text(
        "from tests.samples.predicting import blobs_or_file\ndef blobs(): return blobs_or_file()\n"
    )
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    run = Run(tmp_path / "run", *OWN[:-1], "+data._target_=mine.blobs")
    run.train(env=env)
    code.write_text(code.read_text() + "EDITED = True\n")
    np.save(new, np.where(np.arange(301)[:, None] == 5, np.nan, np.load(new)))
    predict = "-m", "trainkeel", "predict", f"run.dir={run.dir}", f"input={new}"
    predict += (f"output={tmp_path}/out.csv",)
    assert "in row 5, is nan" in python(*predict, env=env, code=2).output
    output = python(*predict, "++data.refuse_nan=false", env=env).output
    assert "The code has changed since this run was trained: mine.py" in output


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "row,checked,text,prediction\n1,ok,a,0\n"),
        ("a.csv", "row,prediction,prediction_by_hand\n1,0,1\n"),
        ("a.csv", "row,prediction\n1,0\n2,0,wrong\n"),
        ("a.csv", "text\nnew\n"),
        ("a.jsonl", '{"row": 1, "prediction": 0}\n{"row": 2, "ok": true, "prediction": 0}\n'),
    ],
)
def test_a_column_that_a_person_added_is_noticed_anywhere(name, content, tmp_path):
    (tmp_path / "ours.csv").write_text("row,text,prediction_0,prediction_1\n1,a,0,0\n")
    _check_replaceable(tmp_path / "ours.csv", {"text", "prediction"})
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match="holds more than predictions"):
        _check_replaceable(tmp_path / name, {"text", "prediction"})


def test_a_row_whose_probability_is_nan_gets_no_class(tmp_path):
    (tmp_path / "predictions.jsonl").write_text('{"prediction": "cat", "probability": null}\n')
    _write(tmp_path, tmp_path / "out.csv", set())
    assert read_csv(tmp_path / "out.csv") == [{"row": "1", "prediction": "", "probability": ""}]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task._target_=tests.samples.plain.Softmax", 'Add "prediction": Predictions('),
        ("task._target_=tests.samples.predicting.Peeking", "prediction depends on label"),
        ("input={}/narrow.npy", "examples have shapes"),
        ("output={}/notes.csv", "holds more than predictions"),
        *(
            pytest.param(*row, marks=exhaustive)
            for row in [
                ("input={}/gone.npy", "doesn't exist"),
                ("output={}/out.xlsx", "must end in .csv or .jsonl"),
                ("output={}/notes.csv/out.csv", "Can't write in"),
                ("output=null", "input=PATH output=FILE"),
                ("-m", "predict doesn't sweep"),
                ("optimizer.lr=1", "has no effect"),
            ]
        ),
    ],
)
def test_refusals(override, message, new, shared_run, tmp_path):
    np.save(tmp_path / "narrow.npy", np.zeros((3, 11), np.float32))
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    before = set(tmp_path.iterdir())
    done = shared_run(*OWN).predict(new, tmp_path / "out.csv", override.format(tmp_path), code=2)
    assert message in done.output and "Traceback" not in done.output
    assert set(tmp_path.iterdir()) == before
