"""Drawn programs are stopped and resumed again and again, and the witness refuses none of them.

`make test` runs three resumes on each backend, and `make test-exhaustive` 200 in all.
"""

import random

import pytest

from tests.harness import Run, backends, tiny
from tests.resume import parts
from tests.samples.sources import blobs
from trainkeel.base import wire
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow

PARTS = parts.__name__


def draw_program(rng, backend):
    own = f"tests.resume.on_{backend}"
    choices = [
        ["model.dropout=0.0", "model.dropout=0.2"],
        ["train.precision=fp32", "train.precision=bf16"],
        ["hooks=none", "hooks=ema", "hooks=[ema,plateau]", f"+hooks.mine._target_={PARTS}.Counter"],
        [f"data.train._target_={PARTS}.{name}" for name in ("Blobs", "Augmented", "Shuffled")],
        ["task=classify", f"task._target_={own}.WarmsUp"],
        ["model=mlp", "model=mlp", f"model._target_={own}.normalised"],
        ["train.clip_norm=null", "train.clip_norm=0.5"],
        ["train.batch_size=32", "train.batch_size=15"],
    ]
    drawn = [rng.choice(options) for options in choices]
    data = [key for key in blobs() if "Shuffled" not in drawn[3] or "train.size" not in key]
    cadence = "train.steps=200", "checkpointer.every=4", "evaluator.every=6"
    return (*tiny(backend), *data, *drawn, *cadence)


def draw_machine(rng, is_stream):
    processes = rng.choice([1, 1, 2])
    return (
        f"cluster.processes={processes}",
        f"cluster.sharding={rng.choice(['replicated', 'fsdp']) if processes > 1 else 'replicated'}",
        f"train.microbatches={rng.choice([1, 1, 2])}",
        f"train.log_every={rng.choice([1, 7])}",
        f"data.workers={0 if is_stream else rng.choice([0, 0, 1])}",
    )


def resume_repeatedly(folder, backend, seed, resumes):
    rng = random.Random(f"{backend} {seed}")
    run, machine, step = Run(folder, *draw_program(rng, backend)), (), 0
    is_stream = any("Shuffled" in key for key in run.overrides)
    for attempt in range(resumes + 1):
        if attempt:  # or the resume would have nothing to be compared with
            witness = run.dir / "checkpoints" / str(max(run.checkpoints)) / "witness.msgpack"
            assert wire.unseal(witness.read_bytes())["step"]
        machine = machine if machine and rng.random() < 0.5 else draw_machine(rng, is_stream)
        step += rng.randint(2, 6)
        output = run.train(*machine, code=75, fault=Fault("SIGTERM", "step", step)).output
        assert "isn't the one" not in output
        step = run.result["step"]  # ranks may agree on the stop some steps later
        if step >= 150:
            pytest.fail("the run is too short for its resumes")


@pytest.mark.parametrize("backend", backends())
def test_a_sample(backend, tmp_path):
    resume_repeatedly(tmp_path, backend, seed=0, resumes=3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1, 21))
@pytest.mark.parametrize("backend", backends())
def test_two_hundred_resumes(backend, seed, tmp_path):
    resume_repeatedly(tmp_path, backend, seed, resumes=5)
