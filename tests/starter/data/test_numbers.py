"""data=none, for a task that makes its own batches."""

import pytest

from starter.data.numbers import numbers
from tests.documented import run_example
from tests.harness import Run, needs_backend
from trainkeel.base.faults import Fault
from trainkeel.data.batches import Layout, eval_batches, train_batches
from trainkeel.stats import Loss


def documented(setup):
    return run_example("sources.md", "class Sine")["Sine"](setup)


def on_torch(setup):
    import torch

    from trainkeel.backends.torch import LossTask

    class Sine(LossTask):
        def loss(self, model, batch):
            x = 6 * torch.rand(len(batch["mask"]), 1) - 3
            return {"loss": Loss.of((model(x) - x.sin())[:, 0] ** 2, batch["mask"])}

    return Sine(setup)


def test_no_number_comes_twice():
    data, layout = numbers(50), Layout(25)
    items = [*train_batches(data.train, layout, range(40), 0, 0), *eval_batches(data.eval, layout)]
    assert len({index for item in items for index in item.batch["index"].tolist()}) == 1050


def job(backend, task):
    keys = (f"backend={backend}", "data=none", f"task._target_={__name__}.{task}")
    keys += ("+model.input_shape=[1]", "+model.num_classes=1", "model.hidden=[32,32]")
    return *keys, "data.eval_examples=300", "train.steps=200", "optimizer.lr=0.01"


@pytest.mark.slow
@needs_backend("jax")
def test_the_documented_task_learns(tmp_path):
    (run := Run(tmp_path / "run", *job("jax", "documented"), "checkpointer=none")).train()
    metrics = run.result["metrics"]
    assert metrics["eval/examples"] == 300 and metrics["eval/loss"] < 0.1  # 0.52 for a constant


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("backend", "task"),
    [
        pytest.param("jax", "documented", marks=needs_backend("jax")),
        pytest.param("torch", "on_torch", marks=needs_backend("torch")),
    ],
)
def test_a_task_that_simulates_learns_and_resumes(backend, task, tmp_path):
    whole, run = (Run(tmp_path / name, *job(backend, task)) for name in ("whole", "run"))
    whole.train()
    run.train(code=75, fault=Fault("SIGTERM", "step", 77))
    run.train()
    run.assert_equals(whole)
    metrics = whole.result["metrics"]
    assert metrics["eval/examples"] == 300 and metrics["eval/loss"] < 0.1  # 0.52 for a constant
