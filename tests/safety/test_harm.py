"""Each layer beside the harm that it prevents, through train.py."""

import re

import pytest

from tests.harness import PLAIN, Run, backends, tiny
from tests.samples.loggers import logger
from tests.samples.sources import blobs
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow
# The framework-free backend stands for all in `make test`.
BACKENDS = [
    "plain",
    *(pytest.param(*p.values, marks=[*p.marks, pytest.mark.exhaustive]) for p in backends()),
]


@pytest.fixture(params=BACKENDS)
def two(request, tmp_path):
    job = (*tiny(request.param), "cluster.processes=2")
    return lambda name, *more: Run(tmp_path / name, *job, *more)


def test_slow_storage_is_waited_for_only_with_readiness(two):
    slow = Fault("sleep", "read", 5, rank=1, seconds=12)
    off = two("off", "data_readiness=none", "cluster.stall_timeout=3")
    off.train(code=1, fault=slow)
    off.assert_failed(1, "read", "no progress for 3 s")
    on = two("on", "data_readiness.warn_after=1", "cluster.stall_timeout=3")
    assert "for rank 1 to read step 5" in on.train(fault=slow).output


def test_batches_that_differ_across_ranks_are_explained_only_with_readiness(two):
    off = two("off", *blobs(odd=True), "data_readiness=none")
    assert "differ across ranks" not in off.train(code=1).output
    off.assert_failed(1, "step", "12")  # a product of matrices that don't fit, in its own words
    assert re.search("matmul|dot_general|cannot be multiplied", off.result["error"]["message"])
    on = two("on", *blobs(odd=True))
    on.train(code=1)
    assert on.result["error"]["message"] == (
        "batches for step 3 differ across ranks: rank 1 has inputs float32[16, 5], "
        "and rank 0 has inputs float32[16, 12]"
    )


def test_a_straggler_shows_only_with_allgather(two):
    job = (*blobs(delay=0.3), "train.steps=35")
    off, on = two("off", *job, "stats=local"), two("on", *job)
    assert "is a straggler" not in off.train().output
    assert "Rank 1 is a straggler" in on.train().output
    assert (off.curve("perf/highest_rank")[7], on.curve("perf/highest_rank")[7]) == (0, 1)
    assert "'highest_rank': " in off.log(rank=1)
    assert off.curves == on.curves


def test_a_stalled_logger_ends_the_run_only_without_the_safe_writer(two):
    off = two("off", logger("Stalls"), "metric_writer=plain", "cluster.stall_timeout=3")
    off.train(code=1)
    off.assert_failed(0, "log", "no progress for 3 s")
    on = two("on", logger("Stalls"), "metric_writer.close_timeout=1")
    assert "Stalls is stalled" in on.train().output
    assert max(on.curve("train/loss")) == 40


def test_a_killed_evaluation_starts_over_only_with_the_standard_evaluator(two):
    for evaluator, code in [("standard", 1), ("checkpointed", 0)]:
        run = two(evaluator, f"evaluator={evaluator}", "evaluator.every=null")
        if evaluator == "standard":
            run.overrides = [arg for arg in run.overrides if "save_every" not in arg]
        run.train(code=1, fault=Fault("SIGKILL", "evaluation", 11, rank=1))
        run.assert_failed(1, "evaluation", "killed by SIGKILL")
        # Only an evaluation that starts over meets this fault.
        output = run.train(code=code, fault=Fault("raise", "evaluation", 2)).output
        if evaluator == "standard":
            run.assert_failed(0, "evaluation", "planted fault in evaluation 2")
        else:
            assert "Continuing the evaluation of eval after batch 9" in output


def test_a_logger_that_raises_costs_a_few_warnings(shared_run, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, logger("Raises"))
    assert 1 <= run.train().output.count("the tracker is down") <= 4
    run.assert_equals(shared_run(*PLAIN))
