"""Hooks on each backend, and the two that ship, against NumPy and torch's own scheduler."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import ROOT, Run, backends, needs_backend, sampled_on, tiny
from tests.hooks.samples import hook
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
# No evaluation improves by that much, so the rate falls after each but the first.
SHIPPED = ("hooks=[ema,plateau]", "hooks.plateau.patience=0", "hooks.plateau.threshold=0.9")
FSDP = ("cluster.processes=2", "cluster.sharding=fsdp")


@pytest.fixture(params=backends())
def backend(request):
    return request.param


def weights(run, name="model"):
    return load_file(run.dir / f"{name}.safetensors")


@pytest.mark.parametrize(
    ("backend", "cluster"),
    [
        pytest.param(name, cluster, id=f"{name}-{ranks}", marks=[needs_backend(name), *marks])
        for name in ("jax", "torch")
        for ranks, cluster, marks in (
            ("1", (), [exhaustive]),
            ("2-fsdp", FSDP, []),
            ("2", FSDP[:1], [exhaustive]),
        )
    ],
)
def test_hooks_with_arrays_resume_to_the_same_bits(backend, cluster, tmp_path):
    own = hook(f"{backend.capitalize()}Lookahead")
    job = (*tiny(backend), *SHIPPED, *own, "evaluator.every=10", "model.hidden=[300]", *cluster)
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    whole.train()
    killed = 1 if cluster else -9
    run.train(code=killed, fault=Fault("SIGKILL", "step", 35))
    if cluster:
        run.assert_failed(0, "step", "killed by SIGKILL")
    run.train()
    assert run.attempts[1]["from_step"] in (20, 30)  # the kill may come before step 30 is saved
    run.assert_equals(whole)
    for file in [whole.dir / "ema.safetensors", *whole.dir.glob("sum*")]:
        assert (run.dir / file.name).read_bytes() == file.read_bytes(), file.name
    assert len(list(run.dir.glob("sum*"))) == (2 if cluster else 1)


@sampled_on("torch")
def test_the_average_moves_between_shardings(backend, tmp_path):
    job = (*tiny(backend), "hooks=ema", "model.dropout=0", "model.hidden=[300]")
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    whole.train()
    run.train(code=75, fault=Fault("SIGTERM", "step", 7))
    run.train(*FSDP, code=75, fault=Fault("SIGTERM", "evaluation", 3))
    run.train()
    for name, array in weights(whole, "ema").items():
        np.testing.assert_allclose(weights(run, "ema")[name], array, atol=1e-4, err_msg=name)


def test_the_average_equals_numpys_and_leaves_training_alone(backend, shared_run, tmp_path):
    model = ("model=cnn", "model.channels=[4]") if backend == "torch" else ()  # an integer buffer
    plain = shared_run(*tiny(backend), *model)
    run = Run(tmp_path / "run", *plain.overrides, "hooks=ema", "hooks.ema.decay=0.9")
    run.train(*hook("Recorder"))
    assert plain.curves.items() < run.curves.items()
    for name, found in weights(run, "ema").items():
        average, *later = (np.load(run.dir / f"weights{step}.npz")[name] for step in range(1, 41))
        for array in later:
            average = array if array.dtype.kind == "i" else 0.9 * average + 0.1 * array
        np.testing.assert_allclose(found, average, atol=1e-5, err_msg=name)

    scored = Run(tmp_path / "scored", *plain.overrides, f"run.init_from={run.dir}/ema.safetensors")
    scored.train(*hook("AtRest"))
    assert scored.result["metrics"]["eval/loss"] == run.result["metrics"]["eval/ema/loss"]
    assert run.result["metrics"]["eval/ema/loss"] != run.result["metrics"]["eval/loss"]


@pytest.mark.parametrize(
    "backend",
    [  # updates/jax_differential.py has JAX's quick form
        *backends("torch"),
        *(pytest.param(b, marks=[needs_backend(b), exhaustive]) for b in ("jax", "kauldron")),
    ],
)
def test_lr_scale_is_a_factor_on_the_rate_from_the_next_step(backend, tmp_path):
    job = (*tiny(backend), "train.log_every=1", "optimizer.weight_decay=0.5")
    job += ("backend.steps_per_call=1",) if backend == "kauldron" else ()  # through its own step
    scaled = Run(tmp_path / "scaled", *job, "optimizer.lr=0.004", *hook("Scale", at=13, to=0.25))
    by_hand = Run(tmp_path / "by_hand", *job)
    scaled.train()
    by_hand.train("optimizer.lr=0.004", code=75, fault=Fault("SIGTERM", "step", 13))
    by_hand.train("optimizer.lr=0.001", "run.allow_changes=[optimizer.lr]")
    assert by_hand.attempts[1]["from_step"] == 13
    assert scaled.curves == pytest.approx(by_hand.curves, rel=1e-5)


@needs_backend("torch")
@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_equals_reduce_lr_on_plateau(mode):
    from types import SimpleNamespace

    import torch

    from starter.hooks.plateau import Plateau

    settings = {"mode": mode, "patience": 1, "factor": 0.9, "threshold": 0.01}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **settings)
    ours, run = Plateau("score", **settings), SimpleNamespace(lr_scale=1.0)
    for value in np.exp(np.random.default_rng(0).normal(size=60).cumsum() / 20):
        theirs.step(value)
        ours.after_evaluation(run, {"score": value})
        assert run.lr_scale == optimizer.param_groups[0]["lr"]
    assert 0.9**30 < run.lr_scale < 1


@needs_backend("torch")
def test_on_torch_modes_and_frozen_layers_survive_a_resume_and_new_arrays_are_refused(tmp_path):
    job = (*tiny("torch"), *hook("Stages"))
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    whole.train()
    run.train(code=75, fault=Fault("SIGTERM", "step", 25))
    run.train()
    run.assert_equals(whole)
    pruned = Run(tmp_path / "pruned", *tiny("torch"), *hook("Prunes"))
    assert "added or dropped the model's head.weight" in pruned.train(code=1).output


@needs_backend("jax")
def test_jax_still_joins_steps_under_a_hook_that_doesnt_read_the_state(tmp_path):
    run = Run(tmp_path / "run", *tiny("jax"), *hook("HeldSteps"))
    run.train()
    assert [run.curve("held")[step] for step in range(2, 8)] == [1, 2, 3, 4, 5, 6]


@needs_backend("kauldron")
def test_a_kauldron_config_file_refuses_hooks(tmp_path):
    config = f"backend.config={ROOT}/examples/kauldron/config.py"
    run = Run(tmp_path / "run", "backend=kauldron", config, "hooks=ema")
    assert "backend.config runs no hooks" in run.train(code=2).output
