"""Drawn programs end with the same bits on any number of devices, and when that number changes.

CI runs two on each backend, and `make test-exhaustive` 100. On JAX most of those have
their devices simulated in one process, which then compiles once.
"""

import random

import pytest

from tests.harness import Run, backends, needs_backend
from tests.slices.parts import data
from trainkeel.base import wire
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.slow, pytest.mark.long]

CADENCE = (
    *("train.steps=17", "train.log_every=3", "checkpointer.every=4", "checkpointer.keep_every=4"),
    *("evaluator.every=8", "evaluator.batch_size=14", "schedule.warmup_steps=2"),
    "optimizer.lr=0.01",
)


def draw_program(rng, backend):
    own = f"tests.slices.on_{backend}"
    width = rng.choice([7, 16, 24, 64])
    rows = *data("Weighted", 4), f"task._target_={own}.Weighted", f"model.hidden=[{width},10]"
    tokens = *data("Sentences", 11), "task=language_model", "model=transformer", "model.depth=1"
    models = {
        "mlp": rows,
        "batch norm": (*rows, f"model._target_={own}.Normalised"),
        "skips": (*rows, f"model._target_={own}.Skips"),
        "transformer": (*tokens, f"model.width={width + width % 2}", "model.heads=2"),
    }
    choices = [
        ["optimizer=adamw", "optimizer=adamw", "optimizer=muon", "optimizer=muon", "optimizer=sgd"],
        ["model.dropout=0.0", "model.dropout=0.2", "model.dropout=0.2"],
        ["train.clip_norm=null", "train.clip_norm=0.3", "train.clip_norm=0.3"],
        ["train.precision=fp32", "train.precision=fp32", "train.precision=bf16"],
        ["train.batch_size=24", "train.batch_size=13"],
        ["hooks=none", "hooks=ema", "hooks=plateau"],
        [f"seed={rng.randrange(100)}"],
    ]
    return (
        f"backend={backend}",
        *CADENCE,
        *rng.choice([*models.values()]),
        *map(rng.choice, choices),
    )


def agree(folder, program, machines, stop, simulated):
    """The run is killed on the second machine, and continued on the first."""

    def on(run, machine, **options):
        count, sharding = machine
        keys = f"cluster.processes={1 if simulated else count}", f"cluster.sharding={sharding}"
        env = {"JAX_NUM_CPU_DEVICES": count} if simulated else {}
        return run.train(*keys, env=env, **options).output

    whole, moved = Run(folder / "whole", *program), Run(folder / "moved", *program)
    on(whole, machines[0])
    on(moved, machines[1], code=None, fault=Fault("SIGKILL", "step", stop))
    output = on(moved, machines[0])
    assert "Resuming from step" in output and "differently" not in output
    moved.assert_equals(whole)
    for step in (4, 8, 12):  # what the witness compares exactly
        was, now = (witness(run, step) for run in (whole, moved))
        assert was["step"] == now["step"] and was["step"]["weights"]
        assert was["conditions"]["machine"] == now["conditions"]["machine"]


@pytest.mark.parametrize("backend", backends())
def test_a_transformer_that_is_large_enough_for_other_kernels(backend, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(9000))))
    job = (
        *(f"backend={backend}", "experiment=text", f"data.path={tmp_path}/text.txt"),
        *("data.seq_len=256", "model.width=256", "model.depth=1", "model.heads=4"),
        *("model.dropout=0.1", "train.batch_size=8", "train.steps=2", "train.slices=4"),
        *("schedule.warmup_steps=0", "evaluator.max_examples=4", "evaluator.batch_size=4"),
    )
    one, four = Run(tmp_path / "one", *job), Run(tmp_path / "four", *job, "cluster.sharding=fsdp")
    one.train()
    if backend == "jax":
        four.train(env={"JAX_NUM_CPU_DEVICES": 4})
    else:
        four.train("cluster.processes=4")
    four.assert_equals(one)


def witness(run, step):
    return wire.unseal((run.dir / "checkpoints" / str(step) / "witness.msgpack").read_bytes())


def drawn(backend, routine):
    marks = [needs_backend(backend)]
    return [
        pytest.param(backend, seed, marks=marks + [pytest.mark.exhaustive] * (seed not in routine))
        for seed in range(100)
    ]


@pytest.mark.parametrize(("backend", "seed"), [*drawn("jax", (0, 1)), *drawn("torch", (0, 1))])
def test_a_drawn_program(backend, seed, tmp_path):
    rng = random.Random(f"{backend} {seed}")
    slices = rng.choice([4, 4, 8, 6, 12])
    counts = sorted(rng.sample([count for count in (1, 2, 3, 4) if slices % count == 0], 2))
    machines = [(count, rng.choice(["replicated", "fsdp"])) for count in counts]
    program = *draw_program(rng, backend), f"train.slices={slices}"
    print(*program, machines)
    agree(tmp_path, program, machines, rng.randint(10, 16), backend == "jax" and seed % 10 > 0)
