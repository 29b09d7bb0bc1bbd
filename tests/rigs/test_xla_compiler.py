"""JAX's step as XLA compiles it for H100s: its kernels, collectives and memory."""

import json
import os
import sys

import pytest

from tests.harness import ROOT, python

pytestmark = [
    pytest.mark.rigs,
    pytest.mark.skipif(sys.platform != "linux", reason="XLA's CUDA plugin is built for Linux"),
]
exhaustive = pytest.mark.exhaustive

CUDA = ROOT / ".cuda"
# 0.7 billion parameters and few tokens, so that the state is nearly all of the memory.
WIDE = "model.depth=6 model.width=3072 model.heads=24 model.num_classes=8192 data.seq_len=256"
WIDE += " train.batch_size=8"
FSDP, HYBRID = "cluster.sharding=fsdp", "cluster.sharding=hybrid cluster.shard_size=4"


def compiled(*cases):
    assert CUDA.exists(), "make test-rigs installs XLA's GPU compiler"
    path = os.pathsep.join(map(str, [CUDA, ROOT / "src", ROOT]))
    script = python("tests/rigs/xla_compiler.py", *cases, env={"PYTHONPATH": path}, fresh=True)
    print(script.output)
    return json.loads(script.output.splitlines()[-1])


def test_gpt2_small_is_the_hand_written_step_and_determinism_costs_little_memory():
    ours, peer = compiled("train 1", "peer")
    assert sum(ours["kernels"].values()) <= 1.03 * sum(peer["kernels"].values())
    assert ours["memory"] <= 1.03 * peer["memory"]
    assert ours["products"] == {"bf16": 2 * 3 * (4 * 12 + 1)}  # operands, passes and layers
    assert ours["kernels"]["attention"] == 2 * 12 and not ours["loops"]

    (exact,) = compiled("train 1 train.deterministic=true")
    assert exact["memory"] <= 1.25 * ours["memory"]
    assert list(exact["products"]) == ["bf16"]
    assert "attention" not in exact["kernels"] and not exact["loops"]


@pytest.mark.parametrize(
    ("layout", "shards"),
    [
        ("", 1),
        (FSDP, 8),
        (HYBRID, 4),
        pytest.param(f"{FSDP} train.remat=true", 8, marks=exhaustive),
        pytest.param(f"{FSDP} model.depth=12", 8, marks=exhaustive),
    ],
    ids=["replicated", "fsdp", "hybrid", "fsdp-remat", "fsdp-deep"],
)
def test_each_of_eight_gpus_holds_its_share_and_sends_only_weights_and_gradients(layout, shards):
    step, evaluation = compiled(f"train 8 {WIDE} {layout}", f"eval 8 {WIDE} {layout}")
    sent, parameters = step["sent"], step["parameters"]
    assert step["kernels"]["attention"] and list(step["products"]) == ["bf16"]
    # In float32, a parameter has two moments and a gradient.
    assert step["arguments"] == pytest.approx(12 * parameters / shards, rel=0.01)
    assert step["memory"] <= 1.2 * 16 * parameters / shards
    assert set(sent) <= {"all-gather", "all-reduce", "reduce-scatter"}
    # Each weight is gathered for both passes. The tied embedding has two gradients.
    assert sent.get("all-gather", 0) == pytest.approx(2 if shards > 1 else 0, abs=0.05)
    reduced = 1 + (1 / shards if layout == HYBRID else 0)  # the groups then add their shards
    assert sent["all-reduce"] + sent.get("reduce-scatter", 0) == pytest.approx(reduced, abs=0.05)
    if shards > 1:  # the whole model in bf16 would take 2 bytes a parameter
        assert evaluation["memory"] - evaluation["arguments"] < 0.7 * parameters


@pytest.mark.parametrize(
    "variants",
    [
        ["", "model.tie_embeddings=false train.remat=true"],
        pytest.param(
            ["train.precision=fp32 model.dropout=0.1", "model.depth=12"], marks=exhaustive
        ),
    ],
    ids=["quick", "rest"],
)
def test_gradients_are_all_reduced_once_for_all_microbatches(variants):
    job = "train 8 model.depth=1 train.batch_size=64 train.microbatches=4"
    for step in compiled(*(f"{job} {variant}" for variant in variants)):
        assert step["loops"] == 1 and sum(step["sent_in_loop"].values()) < 1e-6  # the stats
        assert step["sent"] == {"all-reduce": pytest.approx(1, abs=1e-3)}


def test_a_restart_makes_the_same_program_and_so_finds_it_in_the_cache():
    layouts = "", FSDP, f"{HYBRID} train.microbatches=2 train.remat=true"
    found = compiled(*(f"restart 8 model.depth=1 {layout}" for layout in layouts))
    assert found == [{"same": True, "cudnn": True}] * 3


def test_the_paths_for_several_gpus_give_the_usual_values():
    python("tests/rigs/jax_as_on_gpus.py", env={"JAX_NUM_CPU_DEVICES": 4}, fresh=True)
