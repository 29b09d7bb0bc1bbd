"""evaluator.final_sets: scored once, at the end, with the best step's weights."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import PLAIN, Run, backends, needs_backend, tiny
from tests.samples.sources import Blobs, blobs
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive

# The highest loss counts as the best, so the best step is the first that is evaluated, 20. The test
# set has 10 batches and the eval set 2, so a fault in batch 8 hits the test set.
SETS = (
    *blobs(),
    *("+data.evals.test._target_=tests.samples.sources.Blobs", "+data.evals.test.size=301"),
    *("+data.evals.test.seed=2", "train.monitor_mode=max", "schedule=constant"),
)
FINAL = (*SETS, "evaluator.final_sets=[test]")
SMALL_STEPS = (*PLAIN, *FINAL, "optimizer.lr=0.0003")


def loss_by_hand(file):
    """Of a linear model, whichever backend's names it has."""
    weights, test = load_file(file), Blobs(301, seed=2)
    (kernel,) = (w if w.shape == (12, 4) else w.T for w in weights.values() if w.ndim == 2)
    logits = test.inputs.astype(float) @ kernel + weights.get("head.bias", 0)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(301), test.labels])


def assert_scored_once_on_the_best(run, *earlier_ends):
    final, last = run.result["final"], run.result["step"]
    assert final["step"] == run.result["best"]["step"] < last
    assert final["metrics"]["eval/test/examples"] == 301
    loss = final["metrics"]["eval/test/loss"]
    assert loss == pytest.approx(loss_by_hand(run.dir / "best.safetensors"), abs=1e-5)
    assert loss != pytest.approx(loss_by_hand(run.dir / "model.safetensors"), abs=1e-3)
    assert run.curves[last, "final/step"] == final["step"]
    assert run.curve("eval/test/loss") == dict.fromkeys([*earlier_ends, last], loss)
    assert not any("test" in key for key in run.result["metrics"])
    assert [path.name.split("-")[0] for path in run.dir.glob("evals/test/*")] == [
        str(final["step"])
    ]


TWO = ("cluster.processes=2", "cluster.sharding=fsdp")


@pytest.mark.parametrize(
    ("backend", "more"),
    [
        pytest.param("jax", (), marks=needs_backend("jax")),
        pytest.param("torch", ("checkpointer=none",), marks=needs_backend("torch")),
        pytest.param("kauldron", (), marks=[needs_backend("kauldron"), exhaustive]),
        *(
            pytest.param(*backend.values, more, marks=[*backend.marks, exhaustive])
            for backend in backends()
            for more in [("checkpointer.keep=1",), TWO, (*TWO, "checkpointer=none")]
        ),
    ],
)
def test_the_best_weights_are_scored_and_the_last_are_kept(backend, more, tmp_path):
    run = Run(tmp_path / "run", *tiny(backend), *FINAL, "model.hidden=[]", *more)
    output = run.train("+hooks.last._target_=tests.samples.exporting.AtTheEnd").output
    assert_scored_once_on_the_best(run)
    assert "Final sets, with the weights of step 20:" in output
    at_the_end, model = (run.dir / f"{name}.safetensors" for name in ("end", "model"))
    assert at_the_end.read_bytes() == model.read_bytes()


@pytest.mark.parametrize(
    ("action", "code", "processes"),
    [("SIGTERM", 75, 1), ("SIGKILL", 1, 2), pytest.param("SIGKILL", -9, 1, marks=exhaustive)],
)
def test_a_pass_that_is_cut_short_continues(action, code, processes, shared_run, tmp_path):
    whole = shared_run(*SMALL_STEPS, f"cluster.processes={processes}")
    run = Run(tmp_path / "run", *whole.overrides)
    run.train(fault=Fault(action, "evaluation", 8, processes - 1), code=code)
    assert run.result["final"] is None and run.result["status"] != "finished"
    assert "Continuing the evaluation of test after batch" in run.train().output
    run.assert_equals(whole)
    assert run.result["final"] == whole.result["final"]
    assert_scored_once_on_the_best(run)


def test_a_run_that_is_extended_scores_its_new_best(tmp_path):
    run = Run(tmp_path / "run", *SMALL_STEPS, "train.monitor_mode=min")
    run.train("train.steps=20")
    first = run.curve("eval/test/loss")
    assert run.result["final"]["step"] == 20
    run.train(fault=Fault("SIGTERM", "step", 25), code=75)
    assert run.result["final"] is None and run.curve("eval/test/loss") == first
    run.train()
    expected = pytest.approx(loss_by_hand(run.dir / "best.safetensors"))
    assert run.result["final"]["step"] == 40
    assert run.curve("eval/test/loss") == first | {40: expected}


def test_without_its_checkpoint_the_best_file_serves_and_without_both_nothing_does(
    shared_run, tmp_path
):
    run = shared_run(*SMALL_STEPS, "cluster.processes=1").copy(tmp_path / "run")
    shutil.rmtree(run.dir / "checkpoints" / "20")
    run.train("train.steps=45")
    assert_scored_once_on_the_best(run, 40)
    (run.dir / "best.safetensors").unlink()
    assert "no final set is scored" in run.train("train.steps=50").output
    assert run.result["final"] is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("evaluator.final_sets=[tset]", "has no set tset. Did you mean test?"),
        ("train.monitor=eval/test/loss", "needs an eval set that isn't in evaluator.final_sets"),
        ("evaluator.final_sets=[eval]", "needs an eval set that isn't in evaluator.final_sets"),
    ],
)
def test_refusals(override, message, tmp_path):
    assert message in Run(tmp_path / "run", *SMALL_STEPS).train(override, code=2).output
    assert not (tmp_path / "run").exists()


def test_reports_name_the_step(shared_run, tmp_path):
    from trainkeel.report import tables
    from trainkeel.report.runs import read_run
    from trainkeel.report.tables import Sweep

    run = shared_run(*SMALL_STEPS, "cluster.processes=1")
    loss, read = run.result["final"]["metrics"]["eval/test/loss"], read_run(run.dir)
    assert tables.facts(read)["eval/test/loss at step 20"] == loss
    assert tables.seeds_table(Sweep([read]))[0]["eval/test/loss at the best step"] == loss
    (row,) = tables.csv_table(Sweep([read]))
    assert (row["best_step"], row["best_step/eval/test/loss"]) == (20, loss)
    assert "eval/test/loss" not in {*row, *read.curves}
