"""Groups, Muon and schedules through train.py, against plain loops."""

import os
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness import ROOT, TINY, Run, backends, needs_backend, sampled_on
from tests.optimizers import by_hand
from tests.project.tutorial import BLOCK
from tests.samples.sources import Blobs, blobs
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
THAW = "+hooks.thaw._target_=tests.optimizers.by_hand.Thaw"


def rarely(backend, *more):
    marks = [needs_backend(backend), pytest.mark.exhaustive]
    return pytest.param(backend, more, marks=marks, id=" ".join([backend, *more]))


def started_by_hand(folder, backend, *more):
    save_file(by_hand.first_weights(backend), start := folder.with_suffix(".safetensors"))
    return Run(folder, f"backend={backend}", *by_hand.JOB, f"run.init_from={start}", *more)


def assert_trained_as(run, weights, norms):
    # torch's Muon works in bf16, where another order of the rows can change a rounding.
    tolerance = 1e-3 if "head.weight" in weights else 2e-5
    found = load_file(run.dir / "model.safetensors")
    assert found.keys() == weights.keys()
    for name, array in weights.items():
        np.testing.assert_allclose(found[name], array, atol=tolerance, err_msg=name)
    np.testing.assert_allclose([*run.curve("train/grad_norm").values()], norms, rtol=5 * tolerance)
    assert min(norms) < 0.9 < max(norms)  # some steps are clipped


@pytest.mark.parametrize(
    ("backend", "more"),
    [
        *(pytest.param(name, (), marks=needs_backend(name), id=name) for name in ("jax", "torch")),
        rarely("kauldron"),
        *(rarely(name, "train.microbatches=2") for name in ("jax", "torch")),
        *(rarely(name, "cluster.processes=2") for name in ("jax", "torch")),
        *(
            rarely(name, "cluster.processes=2", "cluster.sharding=fsdp")
            for name in ("jax", "torch")
        ),
    ],
)
def test_groups_and_muon_train_as_a_plain_loop_and_resume(backend, more, tmp_path):
    thaws = backend == "torch"
    whole = started_by_hand(tmp_path / "whole", backend, *more, *[THAW] * thaws)
    output = whole.train().output
    assert "Group biases: 20 parameters, lr=0.05" in output and "for Muon: 1. For AdamW" in output
    assert_trained_as(whole, *(by_hand.on_torch(thaw_after=4) if thaws else by_hand.on_jax()))

    awake = np.arange(by_hand.STEPS) >= 4 if thaws else 0
    for name, lr in {"": 0.02, "/plain": 0.1, "/biases": 0.05, "/first": 0.01 * awake}.items():
        rates = list(whole.curve(f"train/lr{name}").values())
        np.testing.assert_allclose(rates, lr * np.array(by_hand.FACTORS), rtol=1e-6, err_msg=name)

    resumed = Run(tmp_path / "resumed", *whole.overrides)
    resumed.train(fault=Fault("SIGTERM", "step", 6), code=75)
    resumed.train()
    resumed.assert_equals(whole)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends())
def test_a_resume_thaws_a_group_if_allowed(backend, tmp_path):
    run = started_by_hand(tmp_path / "run", backend)
    run.train(fault=Fault("SIGTERM", "step", 4), code=75)
    stopped, thaw = run.result["step"], "optimizer.groups.first.frozen=false"
    assert "optimizer.groups.first.frozen: True -> False" in run.train(thaw, code=2).output
    run.train(thaw, "run.allow_changes=[optimizer.groups]")

    factors = np.array(by_hand.FACTORS) * (np.arange(by_hand.STEPS) >= stopped)
    np.testing.assert_allclose([*run.curve("train/lr/first").values()], 0.01 * factors, rtol=1e-6)
    if backend == "torch":
        assert_trained_as(run, *by_hand.on_torch(thaw_after=stopped))
    start, end = by_hand.first_weights(backend), load_file(run.dir / "model.safetensors")
    assert np.abs(end["layers.0.bias"] - start["layers.0.bias"]).max() > 0.01


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends())
def test_groups_that_change_no_value_change_no_training(backend, tmp_path):
    """Moments and counts follow their parameters into groups that are new on resume."""
    whole, regrouped = (Run(tmp_path / name, f"backend={backend}", *TINY) for name in "ab")
    whole.train()
    regrouped.train(fault=Fault("SIGTERM", "step", 16), code=75)
    groups = "+optimizer.groups={biases: {ndim: 1}, head: {match: head.*}}"
    regrouped.train(groups, "run.allow_changes=[optimizer.groups]")
    for name in "train/loss", "train/lr", "train/grad_norm", "eval/loss":
        assert regrouped.curve(name) == pytest.approx(whole.curve(name), rel=1e-5)


@sampled_on("torch")
def test_a_group_that_matches_nothing_is_refused(backend, tmp_path):
    run = Run(tmp_path / "run", f"backend={backend}", *TINY, "+optimizer.groups.a.match=heads.*")
    assert "The nearest names are head." in run.train(code=2).output
    assert not run.files()


@pytest.mark.parametrize("backend", backends())
def test_the_docs_own_optimizer_and_schedule(backend, tmp_path):
    for block in BLOCK.finditer((ROOT / "docs" / "optimizers.md").read_text()):
        if block["path"]:
            path = tmp_path / block["path"].replace("src/starter", "own")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(re.sub(r"\bstarter\b", "own", block["body"]))
    matrix = "head.weight" if backend == "torch" else "head.kernel"
    zeros = {matrix: np.zeros((4, 12) if backend == "torch" else (12, 4)), "head.bias": np.zeros(4)}
    save_file(zeros, tmp_path / "zeros.safetensors")
    run = Run(
        tmp_path / "run",
        *(f"--config-dir={tmp_path}/conf", f"backend={backend}", *blobs(train=25)),
        *("optimizer=sign", "optimizer.lr=0.1", "+optimizer.groups.bias={ndim: 1, lr: 0.03}"),
        *("schedule=halving", "schedule.every=2", "train.steps=6", "train.batch_size=25"),
        *("model.hidden=[]", f"run.init_from={tmp_path}/zeros.safetensors", "train.log_every=4"),
    )
    run.train(env={"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", ROOT, tmp_path]))})

    data, kernel, bias, norms = Blobs(25), np.zeros((12, 4)), np.zeros(4), {}
    for step, factor in enumerate([1, 1, 0.5, 0.5, 0.25, 0.25], 1):
        p = np.exp(data.inputs @ kernel + bias)
        errors = (p / p.sum(1, keepdims=True) - np.eye(4)[data.labels]) / 25
        of_kernel, of_bias = data.inputs.T @ errors, errors.sum(0)
        norms[step] = np.linalg.norm([*of_kernel.flat, *of_bias])
        kernel -= 0.1 * factor * np.sign(of_kernel)
        bias -= 0.03 * factor * np.sign(of_bias)
    found = load_file(run.dir / "model.safetensors")
    np.testing.assert_allclose(found[matrix], kernel.T if backend == "torch" else kernel, atol=1e-6)
    np.testing.assert_allclose(found["head.bias"], bias, atol=1e-6)
    assert run.curve("train/grad_norm") == pytest.approx({4: norms[4], 6: norms[6]}, rel=1e-5)
