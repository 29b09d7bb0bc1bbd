"""The update's promises, through train.py."""

import pytest
from safetensors.numpy import load_file

from tests.harness import TINY, Run, needs_backend
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.slow, needs_backend("torch")]
JOB = ("backend=torch", *TINY, "schedule=constant", "schedule.warmup_steps=0", "train.steps=20")
PARTS = "tests.updates.torch_parts"


@pytest.mark.parametrize(
    "sharding", [pytest.param("replicated", marks=pytest.mark.exhaustive), "fsdp"]
)
def test_a_layer_thaws_and_ranks_stay_equal(sharding, tmp_path):
    run = Run(tmp_path, *JOB, f"model._target_={PARTS}.Staged", "train.monitor=eval/accuracy")
    run.train("cluster.processes=2", f"cluster.sharding={sharding}", "optimizer.weight_decay=0")
    weights = load_file(run.dir / "model.safetensors")
    assert abs(weights["body.bias"]).max() > 0 and weights["steps"] == 20


def test_a_scheduler_that_a_hook_drives_is_logged_and_resumes(tmp_path):
    job = (*JOB, f"task._target_={PARTS}.OnPlateau", "evaluator.every=5", "train.log_every=5")
    whole, resumed = Run(tmp_path / "whole", *job), Run(tmp_path / "resumed", *job)
    whole.train()
    assert whole.curve("train/lr") == {5: 0.125, 10: 0.125, 15: 0.0625, 20: 0.03125}
    assert whole.curve("train/lr/head") == {5: 0.5, 10: 0.5, 15: 0.25, 20: 0.125}
    resumed.train(fault=Fault("SIGTERM", "step", 13), code=75)
    resumed.train()
    resumed.assert_equals(whole)


@pytest.mark.parametrize("processes", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_gradients_that_a_task_accumulates_by_hand_are_resumed(processes, tmp_path):
    job = (*JOB, f"task._target_={PARTS}.Accumulate", f"cluster.processes={processes}")
    job += ("model.hidden=[300]", "evaluator.every=10")  # over 64 KiB
    whole, resumed = Run(tmp_path / "whole", *job), Run(tmp_path / "resumed", *job)
    whole.train()
    resumed.train(fault=Fault("SIGTERM", "evaluation", 1), code=75)
    resumed.train()
    assert resumed.attempts[-1]["from_step"] == 10
    resumed.assert_equals(whole)


def test_replicas_that_drift_are_not_saved(tmp_path):
    run = Run(tmp_path, *JOB, f"+hooks.drift._target_={PARTS}.Drift", "cluster.processes=2")
    assert "model.head.bias" in run.train(code=1).output and not run.checkpoints
