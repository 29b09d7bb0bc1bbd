"""Tables and arrays through train.py, judged by scikit-learn."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import PLAIN, Run, backends, needs_backend, sampled_on, strict_json, tiny
from tests.sweep.sweeping import Sweep
from trainkeel.base.faults import Fault
from trainkeel.report.runs import read_sweep
from trainkeel.report.tables import Sweep as Report

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

from sklearn import compose, impute, metrics, neural_network, pipeline, preprocessing  # noqa: E402

from tests.samples.tables import houses  # noqa: E402

pytestmark = pytest.mark.slow
KAULDRON = pytest.param("kauldron", marks=[needs_backend("kauldron"), pytest.mark.exhaustive])
OTHER = {"price": "sold", "sold": "price"}


def job(folder, label, rows):
    houses(rows).to_csv(folder / "houses.csv", index=False)
    data = ("data=table", f"data.path={folder}/houses.csv", "data.missing=fill")
    task = ("task=regress",) if label == "price" else ()
    return *data, *task, f"data.label={label}", f"data.ignore=[{OTHER[label]}]"


def held_out(run):
    split = strict_json((run.dir / "data.json").read_text())["derived"]["split"]
    return np.array(split["held_out"]) - 2


def predicted(run, frame, folder):
    frame.drop(columns=list(OTHER)).to_csv(folder / "new.csv", index=False)
    run.predict(folder / "new.csv", folder / "out.csv")
    return pd.read_csv(folder / "out.csv").prediction


@pytest.mark.parametrize("backend", [*backends(), KAULDRON])
def test_a_regression_scores_and_predicts_in_the_labels_units(backend, tmp_path):
    run = Run(tmp_path / "run", *tiny(backend), *job(tmp_path, "price", 300), "optimizer.lr=0.03")
    run.train()
    frame = houses(300).iloc[held_out(run)]
    found, guesses = run.result["metrics"], predicted(run, frame, tmp_path)
    assert [found[f"eval/{key}"] for key in ("loss", "mae", "r2")] == pytest.approx(
        [
            score(frame.price, guesses)
            for score in (metrics.mean_squared_error, metrics.mean_absolute_error, metrics.r2_score)
        ],
        rel=1e-4,
    )
    assert found["eval/r2"] > 0.7 and 0.2 < run.curve("train/loss")[40] / found["eval/loss"] < 5


@sampled_on("jax")
def test_several_targets_train_alike_in_any_units(backend, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    runs = []
    for units in ([1, 1], [2.0**20, 2.0**-20]):
        y = (x[:, :2] + 5) * np.float32(units)
        path = tmp_path / f"{len(runs)}.npz"
        np.savez(path, x_train=x[50:], y_train=y[50:], x_test=x[:50], y_test=y[:50])
        keys = ("data=arrays", f"data.path={path}", "task=regress", "optimizer.lr=0.03")
        runs.append(Run(tmp_path / path.stem, *tiny(backend), *keys))
        runs[-1].train()
    first, second = (load_file(run.dir / "model.safetensors") for run in runs)
    assert all((first[name] == second[name]).all() for name in first)
    assert runs[0].result["metrics"]["eval/r2"] == runs[1].result["metrics"]["eval/r2"] > 0.8


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends())
def test_a_regression_resumes_exactly(backend, tmp_path):
    keys = (*tiny(backend), *job(tmp_path, "price", 300))
    whole, run = Run(tmp_path / "whole", *keys), Run(tmp_path / "run", *keys)
    whole.train()
    run.train(fault=Fault("SIGTERM", "step", 13), code=75)
    run.train()
    run.assert_equals(whole)


def test_a_sweep_over_folds_gives_their_mean_and_spread(tmp_path):
    sweep = Sweep(tmp_path / "cv", *PLAIN, *job(tmp_path, "sold", 90), "data.folds=3")
    output = sweep.run("data.fold=0,1,2").output
    scores = [run.result["metrics"]["eval/accuracy"] for run in sweep.runs]
    shown = re.search(r"of 3 folds(?s:.*)eval/accuracy +(\S+) ± (\S+)", output)
    assert float(shown[1]) == pytest.approx(np.mean(scores), rel=1e-3)
    assert float(shown[2]) == pytest.approx(np.std(scores, ddof=1), rel=0.05)

    (group,) = Report(read_sweep(sweep.dir)).groups
    assert len(group.finished) == 3


def scikit_learn(label):
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    words = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    inputs = compose.make_column_transformer(
        (numbers, ["area", "age"]), (words, ["district", "garden"])
    )
    kind = neural_network.MLPRegressor if label == "price" else neural_network.MLPClassifier
    model = pipeline.make_pipeline(inputs, kind(max_iter=1000, random_state=0))
    scaler = preprocessing.StandardScaler()
    return (
        compose.TransformedTargetRegressor(model, transformer=scaler) if label == "price" else model
    )


@needs_backend("jax")
def test_the_defaults_score_as_scikit_learns_mlp(tmp_path):
    run = Run(tmp_path / "run", "backend=jax", *job(tmp_path, "price", 1000))
    run.train()
    frame = houses(1000)
    train, held = frame.drop(index=held_out(run)), frame.iloc[held_out(run)]
    theirs = scikit_learn("price").fit(train, train.price).score(held, held.price)
    assert run.result["metrics"]["eval/r2"] == pytest.approx(theirs, abs=0.03)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends())
@pytest.mark.parametrize(("label", "metric"), [("sold", "eval/accuracy"), ("price", "eval/r2")])
def test_the_defaults_score_as_scikit_learns_mlp_on_the_same_folds(
    label, metric, backend, tmp_path
):
    sweep = Sweep(tmp_path / "cv", f"backend={backend}", *job(tmp_path, label, 1500))
    sweep.run("data.folds=5", "data.fold=range(5)")
    frame, ours, theirs = houses(1500), [], []
    for run in sweep.runs:
        train, held = frame.drop(index=held_out(run)), frame.iloc[held_out(run)]
        theirs.append(scikit_learn(label).fit(train, train[label]).score(held, held[label]))
        ours.append(run.result["metrics"][metric])
    print(f"{backend}, {metric}: {np.mean(ours):.3f}, and scikit-learn {np.mean(theirs):.3f}")
    assert len(ours) == 5 and abs(np.mean(ours) - np.mean(theirs)) < 0.03
    score = metrics.r2_score if label == "price" else metrics.accuracy_score
    assert score(held[label], predicted(run, held, tmp_path)) == pytest.approx(ours[-1], abs=1e-4)
