"""run.init_from. With a learning rate of 0, a run's export is the weights that it started from."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import Run, backends, needs_backend, tiny
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
RARELY = [
    pytest.param(b, marks=[needs_backend(b), pytest.mark.exhaustive]) for b in ("jax", "torch")
]
on_plain = pytest.mark.parametrize("backend", ["plain", *RARELY])
STILL = "seed=1", "optimizer.lr=0", "train.steps=2"


def weights(run):
    return load_file(run.dir / "model.safetensors")


def snapshot(run):
    return run.files(), {path: path.stat().st_mtime_ns for path in [run.dir, *run.dir.rglob("*")]}


@pytest.mark.parametrize("backend", backends())
def test_weights_that_fit_are_taken_and_the_others_reported(tmp_path, shared_run, backend):
    source = shared_run(*tiny(backend)).copy(tmp_path / "source")
    before = snapshot(source)
    run = Run(tmp_path / "run", *source.overrides, *STILL, "model.hidden=[24,12,6]")
    output = run.train(f"run.init_from={source.dir}").output
    old, new = weights(source), weights(run)
    taken = {name for name in old if np.array_equal(old[name], new[name])}
    matrix = {"jax": "kernel", "torch": "weight"}[backend]
    assert taken == old.keys() - {f"head.{matrix}"}
    assert f"of another shape in the file, so freshly initialised: head.{matrix}\n" in output
    assert f"not in the file, so freshly initialised: layers.2.bias, layers.2.{matrix}\n" in output
    assert run.attempts[0]["from_step"] == 0
    assert snapshot(source) == before


@on_plain
def test_an_unfinished_run_gives_its_newest_checkpoint(tmp_path, shared_run, backend):
    whole = shared_run(*tiny(backend))
    source = whole.copy(tmp_path / "source")
    (source.dir / "model.safetensors").unlink()
    before = snapshot(source)
    run = Run(tmp_path / "run", *source.overrides, *STILL)
    none = "checkpointer.store=null" if backend == "plain" else "checkpointer=none"
    refused = run.train(f"run.init_from={source.dir}", none, code=2)
    assert "can't read its checkpoints" in refused.output
    run.train(f"run.init_from={source.dir}")
    np.testing.assert_equal(weights(run), weights(whole))
    assert snapshot(source) == before


@on_plain
def test_a_resume_no_longer_needs_the_file(tmp_path, shared_run, backend):
    source = shared_run(*tiny(backend))
    file = shutil.copy(source.dir / "model.safetensors", tmp_path / "my weights.safetensors")
    run = Run(tmp_path / "run", *source.overrides, *STILL, f"run.init_from={file}")
    run.train(fault=Fault("SIGTERM", "step", 1), code=75)
    file.unlink()
    run.train()
    assert run.attempts[-1]["from_step"] == 1
    np.testing.assert_equal(weights(run), weights(source))


def test_a_file_that_holds_no_weights_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("not weights")
    run = Run(tmp_path / "run", *tiny("plain"), f"run.init_from={tmp_path}/notes.txt")
    assert "takes a run folder or a .safetensors file" in run.train(code=2).output
    assert not run.dir.exists()
