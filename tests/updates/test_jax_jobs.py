"""Updates on JAX, through train.py."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import TINY, Run, backends, needs_backend

pytestmark = [pytest.mark.slow, needs_backend("jax")]
exhaustive = pytest.mark.exhaustive
SHORT = (*TINY, "schedule=constant", "train.steps=10")
TIME = 1.7e9 + 0.25  # which float32 can't hold


def task(name):
    return f"task._target_=tests.updates.jax_samples.{name}"


@exhaustive  # test_jax_update.py has the quick form
def test_the_head_trains_first_and_then_the_whole_model(tmp_path):
    run = Run(tmp_path / "run", "backend=jax", *SHORT, task("FineTune"))
    run.train("+task.frozen=[layers]")
    first = load_file(run.dir / "model.safetensors")
    assert first["log_temperature"] != 0 and not first["layers.0.bias"].any()

    said = run.train("+task.frozen=[]", "train.steps=20", "run.allow_changes=[task]").output
    fresh = next(line for line in said.splitlines() if "starts afresh" in line)
    assert "mu.layers.0.bias" in fresh and "head" not in fresh and "count" not in fresh
    assert load_file(run.dir / "model.safetensors")["layers.0.bias"].any()
    assert run.curve("train/lr") == {7: 0.003, 10: 0.003, 14: 0.003, 20: 0.003}


@pytest.mark.parametrize("sharding", ["fsdp", pytest.param("replicated", marks=exhaustive)])
def test_ranks_start_from_the_same_weights_however_those_were_drawn(sharding, tmp_path):
    job = ("backend=jax", *SHORT, task("Unseeded"), "cluster.processes=2")
    run = Run(tmp_path / "run", *job, f"cluster.sharding={sharding}")
    assert "all of them start from rank 0's" in run.train().output
    rotation = load_file(run.dir / "model.safetensors")["rotation"]
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(4), atol=1e-6)


@exhaustive
def test_replicas_that_drift_apart_arent_saved(tmp_path):
    run = Run(tmp_path / "run", "backend=jax", *SHORT, task("Drifting"), "cluster.processes=2")
    said = run.train(code=1).output
    assert "the state differs in tally" in said and "rank 0's" not in said
    assert not run.checkpoints


@exhaustive
@pytest.mark.parametrize("backend", backends("jax", "kauldron"))
def test_a_kept_float64_field_is_refused_until_x64_is_on(backend, tmp_path):
    inputs, labels = np.full((64, 2), TIME), np.arange(64) % 2
    sets = {f"{part}_inputs": inputs for part in ("train", "eval")}
    np.savez(tmp_path / "data.npz", **sets, train_labels=labels, eval_labels=labels)
    data = ("data=arrays", f"data.path={tmp_path}/data.npz", "data.keep_dtypes=[inputs]")
    job = (f"backend={backend}", *SHORT, *data, task("Latest"))
    assert "++backend.x64=true" in Run(tmp_path / "narrow", *job).train(code=2).output
    run = Run(tmp_path / "wide", *job, "++backend.x64=true")
    run.train()
    assert run.curve("train/latest") == {7: TIME, 10: TIME}
