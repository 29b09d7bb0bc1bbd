"""backend.config: a Kauldron user's own file, through train.py and eval.py."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import ROOT, Run, needs_backend, python
from tests.samples.loggers import logger
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.slow, pytest.mark.long, needs_backend("kauldron")]
HERE = Path(__file__).parent
SAMPLE = ("backend=kauldron", f"backend.config={HERE}/sample_config.py")
SHORT = ("train.steps=20", "evaluator.save_every=2")


def test_a_killed_run_ends_as_stock_kauldron_does(tmp_path):
    job = (*SAMPLE, *SHORT, "train.monitor=eval/metrics/lr", "train.monitor_mode=max")
    run = Run(tmp_path / "run", *job, "+backend.cfg.model.width=5", logger("Histograms"))
    said = run.train(code=75, fault=Fault("SIGTERM", "evaluation", 5)).output
    for note in ("doesn't save its position", "evals.weights is a Norm", "keeps a last, short"):
        assert note in said
    assert (run.result["step"], run.checkpoints) == (10, [5, 8, 10])
    assert (run.dir / "exported.txt").read_text() == "0 (16, 6)"
    assert "gave other batches" in run.train(code=2, env={"OTHER_DATA": "1"}).output
    assert "Continuing the evaluation of eval after batch 5" in run.train().output

    python("-m", "tests.backends.kauldron.stock", tmp_path, preload="kauldron")
    ours, stock = load_file(run.dir / "model.safetensors"), np.load(tmp_path / "weights.npz")
    assert {k: v.tolist() for k, v in ours.items()} == {k: v.tolist() for k, v in stock.items()}
    rows = json.loads((tmp_path / "rows.json").read_text())
    names = {
        "loss": "losses/total",
        "accuracy": "metrics/accuracy",
        "metrics/lr": "metrics/lr",
        "lr": "schedules/learning_rate",
    }
    for name, theirs in names.items():  # Kauldron numbers its updates from 0
        expected = {step + 1: value for step, key, value in rows if key == theirs and step % 4 == 3}
        assert run.curve(f"train/{name}") == pytest.approx(expected, abs=1e-6) and expected
    assert run.curve("eval/examples") == {10: 103, 20: 103}
    assert list(run.curve("eval/weights/norm")) == [8, 16, 20]
    seen = json.loads((run.dir / "histograms.json").read_text())
    assert seen == {"eval/summaries/seen": list(range(103))}

    found = run.evaluated("checkpoint=best", "evaluator.batch_size=50")
    assert found["step"] == run.result["best"]["step"]
    assert found["metrics"]["eval/accuracy"] == pytest.approx(run.result["best"]["value"])


@pytest.mark.exhaustive
def test_two_processes_with_nnx_and_grain_restart_to_the_same_bits(tmp_path):
    job = (SAMPLE[0], f"{SAMPLE[1]}:nnx", *SHORT, "cluster.processes=2", "cluster.sharding=fsdp")
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job, "cluster.restarts=1")
    whole.train()
    run.train(fault=Fault("SIGKILL", "evaluation", 5, rank=1, marker=str(tmp_path / "fired")))
    assert "after batch 4" in run.log() and run.attempts[1]["from_step"] in (8, 10)
    assert run.result["metrics"]["eval/examples"] == 103
    run.assert_equals(whole)


@pytest.mark.exhaustive
def test_the_example_learns_and_refuses_what_would_be_ignored_or_has_changed(tmp_path):
    config = tmp_path / "config.py"
    for path in (ROOT / "examples" / "kauldron").glob("*.py"):
        (tmp_path / path.name).write_text(path.read_text())
    run = Run(tmp_path / "run", "backend=kauldron", f"backend.config={config}")
    assert "+backend.cfg.optimizer" in run.train("optimizer.lr=0.1", code=2).output
    run.train()
    assert run.result["step"] == 600 and run.result["metrics"]["eval/accuracy"] >= 0.96
    config.write_text(config.read_text().replace("init_value=0.01", "init_value=0.02"))
    assert "learning_rate.init_value: 0.01 -> 0.02" in run.train(code=2).output
