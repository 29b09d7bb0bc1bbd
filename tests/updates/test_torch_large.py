"""Hybrid sharding, train.remat and a model that no rank holds, through train.py."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.contract.test_processes import assert_same_numbers, job
from tests.harness import TINY, Run, needs_backend
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.slow, needs_backend("torch")]
PARTS = "tests.updates.torch_parts"
HYBRID = ("cluster.processes=4", "cluster.sharding=hybrid", "cluster.shard_size=2")


def test_a_run_moves_among_replicated_hybrid_and_fsdp(shared_run, tmp_path):
    run = Run(tmp_path, *job("torch"))
    run.train(code=75, fault=Fault("SIGTERM", "step", 4))
    more = ("train.microbatches=2", "train.remat=true")
    stopped = run.train(*HYBRID, *more, code=75, fault=Fault("SIGTERM", "step", 9))
    assert stopped.output.count("train.remat saves little") == 1
    run.train("cluster.processes=2", "cluster.sharding=fsdp", "train.microbatches=1")
    assert_same_numbers(run, shared_run(*job("torch")))
    assert run.curve("perf/held")[8] == pytest.approx(0.5, rel=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's record of peak memory")
@pytest.mark.parametrize("start", ["seed", pytest.param("file", marks=pytest.mark.exhaustive)])
def test_no_rank_holds_the_model_and_the_weights_are_those_of_one_process(start, tmp_path):
    job = ("backend=torch", f"model._target_={PARTS}.large", f"model.hidden={[1024] * 49}")
    job += ("optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=0", "evaluator=none")
    job += ("train.steps=1", "train.batch_size=4")
    one, four = Run(tmp_path / "one", *job), Run(tmp_path / "four", *job)
    one.train("checkpointer=none")
    more = ["seed=5", f"run.init_from={one.dir}"] if start == "file" else []
    more += ["cluster.processes=4", "cluster.sharding=fsdp", f"+hooks.m._target_={PARTS}.Growth"]
    assert "held this" not in four.train(*more).output
    expected, found = (load_file(run.dir / "model.safetensors") for run in (one, four))
    assert expected.keys() == found.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in found)
    size = sum(array.nbytes for array in found.values())
    for rank in range(4):
        rises = json.loads((four.dir / f"growth{rank}.json").read_text())
        # Each adds a quarter: the weights, their gradients, and the copy that a save makes.
        assert len(rises) == 3 and max(rises.values()) < 0.75 * size, rises


@pytest.mark.exhaustive
def test_hybrid_resumes_exactly_and_is_evaluated_by_one_process(tmp_path):
    job = ("backend=torch", *TINY, *HYBRID, "hooks=[ema]", "train.microbatches=2")
    whole, resumed = Run(tmp_path / "whole", *job), Run(tmp_path / "resumed", *job)
    whole.train()
    resumed.train(fault=Fault("SIGTERM", "step", 13), code=75)
    resumed.train()
    resumed.assert_equals(whole)
    assert whole.evaluated()["metrics"]["eval/examples"] == whole.result["metrics"]["eval/examples"]
