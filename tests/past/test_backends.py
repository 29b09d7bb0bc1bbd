"""What going back asks of JAX and torch."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import Run, backends, needs_backend, strict_json, tiny
from tests.past.samples import BAD, Rows, indices_of, rows, steps_with_the_bad_example
from tests.past.test_rules import branch, trainkeel
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
FIRST, SECOND = steps_with_the_bad_example(40)


def layouts(*routine):
    """Each backend, in one process and in two that shard. Those not named are exhaustive."""
    found = []
    for name in ("jax", "torch"):
        for label, more in (("1", ()), ("2", ("cluster.processes=2", "cluster.sharding=fsdp"))):
            marks = [needs_backend(name), *([] if f"{name}-{label}" in routine else [exhaustive])]
            found.append(pytest.param(name, more, id=f"{name}-{label}", marks=marks))
    return found


def net(backend, spoilt):
    return *tiny(backend), *rows(spoilt=spoilt), f"model._target_=tests.past.{backend}_models.Net"


@pytest.mark.parametrize(("backend", "layout"), layouts("jax-1"))
def test_a_branch_ends_on_the_parents_bits(backend, layout, shared_run, tmp_path):
    hooks = "hooks=[ema,plateau,spike]", "hooks.plateau.patience=0", "hooks.plateau.mode=max"
    parent = shared_run(*tiny(backend), *layout, *hooks, "evaluator.every=8", "checkpointer.keep=1")
    assert 24 not in parent.checkpoints and min(parent.curve("train/lr").values()) < 1e-4
    child = branch(parent, tmp_path / "child", "run.branch_step=27")
    assert "Warning" not in child.train().output
    child.assert_equals(parent)


@exhaustive
@pytest.mark.parametrize("backend", backends())
def test_a_new_seed_applies_only_after_the_step(backend, shared_run, tmp_path):
    parent = shared_run(*tiny(backend))
    branch(parent, tmp_path / "child", "run.branch_step=17", "seed=1").train()
    output = trainkeel("diff", parent.dir, tmp_path / "child", code=1)
    assert "The runs first differ at step 18: the batch differs" in output


@pytest.mark.parametrize(("backend", "layout"), layouts("jax-1", "torch-1"))
def test_replay_gives_numpys_losses_and_gradient(backend, layout, tmp_path):
    """With one layer. The highest loss counts as the best, so step 12's weights are exported."""
    job = *tiny(backend), *layout, *rows(), "model.hidden=[]", "train.clip_norm=0.01"
    run = Run(tmp_path / "run", *job, "evaluator.every=12", "train.monitor_mode=max")
    run.train("train.steps=20")
    assert run.result["best"]["step"] == 12
    weights = load_file(run.dir / "best.safetensors")
    output = trainkeel("replay", run.dir, "--step", 13, "--output", tmp_path / "step.json")
    assert "reproduced the logged curves exactly, up to step 14" in output

    data, indices = Rows(), indices_of(13)
    kernel = weights["head.kernel"] if backend == "jax" else weights["head.weight"].T
    x, onehot = data.inputs[indices], np.eye(3)[data.labels[indices]]
    p = np.exp(x @ kernel + weights["head.bias"])
    p /= p.sum(1, keepdims=True)
    found = strict_json((tmp_path / "step.json").read_text())
    losses = {example["index"]: example["loss"] for example in found["examples"]}
    assert losses == pytest.approx(
        dict(zip(indices, -np.log(p[onehot > 0]), strict=True)), rel=1e-5
    )
    assert list(losses.values()) == sorted(losses.values(), reverse=True)
    gradient = np.vstack([x.T @ (p - onehot), (p - onehot).sum(0)]) / 8
    assert found["grad_norms"]["head"] == pytest.approx(np.linalg.norm(gradient), rel=1e-5)


@pytest.mark.parametrize(("backend", "layout"), layouts("jax-1"))
def test_a_nan_names_its_example_and_layer(backend, layout, tmp_path):
    run = Run(tmp_path / "run", *net(backend, -5), *layout)
    run.train(code=1)
    message = run.result["error"]["message"]
    assert f"not finite at step {FIRST}. Made again, the step fails in the same way." in message
    assert f"It comes from example {BAD} " in message
    assert "The first bad output is that of log." in message


@pytest.mark.parametrize(("backend", "layout"), layouts("torch-1"))
def test_a_bad_gradient_names_its_step_and_layer(backend, layout, tmp_path):
    run = Run(tmp_path / "run", *net(backend, 0), *layout, "train.clip_norm=1")
    run.train(code=1)
    assert run.result["step"] == FIRST
    assert "the first bad gradient is gate.scale's" in run.result["error"]["message"]


@pytest.mark.parametrize(("backend", "layout"), layouts("jax-1", "torch-2"))
def test_a_bad_step_is_as_if_it_had_been_left_out(backend, layout, tmp_path):
    skipped = Run(tmp_path / "skipped", *net(backend, -5), *layout, "train.on_non_finite=skip")
    if not layout:
        skipped.train(fault=Fault("SIGTERM", "step", SECOND), code=75)
    skipped.train()
    assert sum(skipped.curve("train/skipped_steps").values()) == 2
    # The example is sound here, and so can have no part in the result.
    listed = Run(tmp_path / "listed", *net(backend, 1), *layout)
    listed.train(f"train.skip_steps=[{FIRST},{SECOND}]")
    skipped.assert_equals(listed)


@pytest.mark.parametrize(
    "backend", [*backends("torch"), pytest.param("jax", marks=[exhaustive, needs_backend("jax")])]
)
def test_many_bad_steps_in_a_row_stop_the_run(backend, tmp_path):
    run = Run(tmp_path / "run", *net(backend, "nan"), "train.batch_size=160")
    run.train("train.on_non_finite=skip", code=1)
    assert "11 steps in a row weren't finite" in run.result["error"]["message"]
    assert f"example {BAD} " in run.result["error"]["message"]


@needs_backend("torch")
def test_a_nan_that_the_model_expects_isnt_blamed_for_a_divergence(tmp_path):
    model = "model._target_=tests.past.torch_models.FillsGaps"
    run = Run(tmp_path / "run", *tiny("torch"), *rows(spoilt="nan"), model, "train.batch_size=160")
    run.train("optimizer=sgd", "optimizer.lr=1e30", "optimizer.weight_decay=0.1", code=1)
    message = run.result["error"]["message"]
    assert "Try a lower optimizer.lr" in message and "The input is bad" not in message
