"""JAX on several ranks: hybrid sharding, first weights and the compilation cache."""

import json
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.cluster.threads import on_ranks
from tests.contract.test_processes import assert_same_numbers, job
from tests.harness import Run, free_port, needs_backend, python, started, tiny
from trainkeel.base.faults import Fault

pytestmark = needs_backend("jax")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

# The overrides, and the share of the state that a rank then holds.
HYBRID = ("cluster.processes=4", "cluster.sharding=hybrid", "cluster.shard_size=2"), 1 / 2
FSDP = ("cluster.processes=3", "cluster.sharding=fsdp", "cluster.shard_size=null"), 1 / 3
REPLICATED = ("cluster.processes=2", "cluster.sharding=replicated", "cluster.shard_size=null"), 1


@slow
@pytest.mark.parametrize(
    "legs",
    [[HYBRID] * 2, pytest.param([REPLICATED, HYBRID, FSDP, HYBRID, REPLICATED], marks=exhaustive)],
    ids=["hybrid", "moving"],
)
def test_two_groups_resume_and_equal_one_process(legs, shared_run, tmp_path):
    run, reference = Run(tmp_path / "run", *job("jax")), shared_run(*job("jax"))
    for number, (cluster, share) in enumerate(legs, 1):
        stop = Fault("SIGTERM", "step", 3 * number) if number < len(legs) else None
        run.train(*cluster, code=75 if stop else 0, fault=stop)
        assert [*run.curve("perf/held").values()][-1] == pytest.approx(share, rel=0.1)
    assert_same_numbers(run, reference)
    assert run.evaluated()["metrics"] == pytest.approx(reference.result["metrics"], abs=1e-5)


@slow
@pytest.mark.parametrize("depth", [1, pytest.param(8, marks=exhaustive)])
def test_an_fsdp_step_sends_weights_and_never_holds_them_all(depth):
    script = python("tests/updates/jax_fsdp.py", depth, env={"JAX_NUM_CPU_DEVICES": 4})
    found = json.loads(script.output.splitlines()[-1])
    # Left alone, XLA gathers the activations of the whole batch instead.
    assert {(*sorted(s),) for s in found["sent"]} == {(*sorted(s),) for s in found["weights"]}
    assert depth == 1 or found["share"] < 0.75


@slow
@exhaustive
def test_a_seed_gives_the_same_weights_at_any_process_count(tmp_path):
    def first_weights(name, *cluster):
        still = ("train.steps=1", "optimizer.lr=0", "schedule=constant", "evaluator=none")
        run = Run(tmp_path / name, "backend=jax", "model.hidden=[48,24]", *still, *cluster)
        run.train()
        return (run.dir / "model.safetensors").read_bytes()

    assert (
        first_weights("one")
        == first_weights("fsdp", *FSDP[0])
        == first_weights("hybrid", *HYBRID[0])
    )


@pytest.mark.parametrize(
    ("folders", "shared"),
    [
        (["a", "a", "a"], True),
        (["a", "a", "b"], False),
        (["a", None, "a"], False),
        ([None, "a", "a"], False),
        (["gs://bucket/a"] * 3, True),
        (["gs://bucket/a", "gs://bucket/b", "a"], False),
        (["file/a"] * 3, False),  # which can't be made
    ],
)
def test_whether_ranks_share_a_cache(folders, shared, tmp_path, monkeypatch):
    from trainkeel.backends.jax.distributed import all_see_one_folder

    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    found = on_ranks(3, lambda peers: all_see_one_folder(peers, folders[peers.rank]))
    assert found == [shared] * 3
    assert not list(tmp_path.rglob(".seen*"))


@pytest.mark.parametrize("alike", [True, False])
def test_gpu_ranks_whose_keys_differ_use_no_cache(alike, monkeypatch):
    from trainkeel.backends.jax import distributed

    updates, real, rank = [], distributed.topology(), threading.local()
    config = SimpleNamespace(update=lambda *change: updates.append(change))
    config.jax_enable_compilation_cache, config.jax_compilation_cache_dir = True, "gs://bucket"
    gpu = SimpleNamespace(config=config, default_backend=lambda: "gpu")
    monkeypatch.setattr(distributed, "jax", gpu)
    monkeypatch.setattr(distributed, "topology", lambda: rank.topology)

    def start(peers):
        rank.topology = real if alike else f"{real}{peers.rank}"
        distributed.drop_cache_unless_shared(peers)

    assert real and on_ranks(2, start) == [None, None]
    assert updates == ([] if alike else [("jax_enable_compilation_cache", False)] * 2)


@slow
@exhaustive
@pytest.mark.parametrize("caches", ["aa", "ab"])
def test_the_cache_is_used_only_if_it_is_shared(caches, tmp_path):
    run = Run(tmp_path / "run", *tiny("jax"), "schedule.warmup_steps=0", "schedule=constant")
    for steps in (2, 4):
        with ExitStack() as stack:
            shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
            shared |= {"JAX_LOG_COMPILES": 1}
            nodes = [
                stack.enter_context(
                    started(
                        sys.executable,
                        *run.command(f"train.steps={steps}"),
                        env=shared | {"RANK": rank, "TRAINKEEL_CACHE": tmp_path / name},
                    )
                )
                for rank, name in enumerate(caches)
            ]
            said = [node.wait().output + run.log(rank) for rank, node in enumerate(nodes)]
    hits = ["cache hit for 'jit_fixed'" in output for output in said]
    assert hits[0] if caches == "aa" else not any(hits)  # on a CPU, only rank 0 ever has a hit
    assert ("isn't cached" in said[0]) == (caches == "ab")
