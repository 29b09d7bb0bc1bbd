from contextlib import ExitStack

import numpy as np
import pytest

from tests.cluster.threads import on_ranks
from tests.data.sources import Counting, custom, example, indexed
from tests.harness import PLAIN, Run, backends, tiny
from trainkeel.base.errors import UsageError
from trainkeel.base.faults import Fault
from trainkeel.cluster import Peers
from trainkeel.data import Data
from trainkeel.data.batches import Layout
from trainkeel.data.feed import TrainFeed, count_steps
from trainkeel.data.opening import open_data
from trainkeel.data.stream import Stream
from trainkeel.safety import CheckpointedEvaluator, Evaluator
from trainkeel.stats import Concat


def first_values(batch):
    return {"seen": Concat(batch["inputs"][:, 0], batch["mask"])}


def expected(count):
    return [row["inputs"][0] for row in indexed(count)]


@pytest.mark.parametrize("sizes", [37, 1, 40, [30, 7, 0], [0, 0, 5], [3, 3, 2], [0, 200, 1]])
@pytest.mark.parametrize("batch_size", [2, 8])
def test_evaluation_counts_each_example_once_and_again_the_next_time(sizes, batch_size):
    def twice(peers):
        evaluator, stream = Evaluator(peers, batch_size=batch_size), Counting(sizes, peers.rank)
        return [evaluator.evaluate(first_values, stream, weights) for weights in "ab"]

    for results in on_ranks(3, twice):
        for result in results:
            assert result["examples"] == np.sum(sizes)
            assert sorted(result["seen"]) == sorted(expected(np.sum(sizes)))


@pytest.mark.parametrize("sizes", [50, [20, 20, 20]])
def test_max_examples_holds_over_all_ranks(sizes):
    def evaluate(peers):
        evaluator = Evaluator(peers, batch_size=6, max_examples=14)
        return evaluator.evaluate(first_values, Counting(sizes, peers.rank), "w")["examples"]

    assert on_ranks(3, evaluate) == [14] * 3


@pytest.mark.parametrize(
    ("before", "after", "ranks", "redone"),
    [
        (60, 60, 3, 36),
        ([50, 10], [50, 10], 2, 38),
        ([60, 0], [60, 0], 2, 48),
        ([50, 10], [60], 1, 60),
    ],
)
def test_a_failed_evaluation_continues_unless_it_is_divided_anew(
    before, after, ranks, redone, tmp_path
):
    counted = []

    def evaluate(peers, sizes, fail_at):
        calls = []

        def step(batch):
            calls.append(batch)
            assert len(calls) != fail_at
            counted.append(batch["mask"].sum())
            return first_values(batch)

        evaluator = CheckpointedEvaluator(peers, tmp_path, batch_size=8, save_every=3)
        return evaluator.evaluate(step, Counting(sizes, peers.rank), "w")

    assert all(isinstance(e, AssertionError) for e in on_ranks(2, lambda p: evaluate(p, before, 5)))
    counted.clear()
    for result in on_ranks(ranks, lambda peers: evaluate(peers, after, None)):
        assert sorted(result["seen"]) == sorted(expected(60))
    assert sum(counted) == redone


def test_a_stream_that_refills_one_buffer_is_read_right():
    class Thrifty(Counting):
        def __iter__(self):
            buffer = np.empty(6, np.float32)
            for row in super().__iter__():
                buffer[:] = row["inputs"]
                yield buffer, row["label"]

    result = Evaluator(Peers()).evaluate(first_values, Thrifty(9), "w")
    assert result["seen"].tolist() == expected(9)


def test_streams_that_differ_are_not_taken_for_parts_in_silence(caplog):
    class Unseeded(Counting):
        def __iter__(self):
            return map(example, np.random.default_rng().permutation(self.size).tolist())

    class KeepsItsGenerator(Counting):
        def __init__(self, rank):
            super().__init__(50)
            self.rng = np.random.default_rng()

        def __iter__(self):
            return map(example, self.rng.permutation(self.size).tolist())

    def opened(make, **declared):
        def on_rank(peers):
            vars(source := make(peers.rank)).update(declared)
            return Stream(source, "eval", peers).divided

        return [str(result) for result in on_ranks(2, on_rank)]

    def parts(rank):
        return Counting([20, 20], rank)

    assert opened(parts, per_rank=True) == ["True"] * 2 and "WARNING" not in caplog.text
    assert opened(parts) == ["True"] * 2 and "taken to be divided" in caplog.text
    assert all("per_rank is false" in error for error in opened(parts, per_rank=False))
    for make in (lambda _: Unseeded(50), KeepsItsGenerator):
        assert all("each time it is opened" in error for error in opened(make))


def test_streams_that_cannot_work_are_refused():
    class Opaque(Counting):
        def state_dict(self):
            return {"given": 0, "file": object()}

    with pytest.raises(UsageError, match="eval set is empty"):
        Stream(Counting(0), "eval", Peers())
    with pytest.raises(UsageError, match="A stream has no epochs"):
        count_steps(Stream(Counting(9), "train", Peers()), 1, 4, 0, 0)
    node = {"_target_": "tests.data.sources.pair", "kind": "Counting", "train": 9, "held_out": 9}
    with pytest.raises(UsageError, match="can't read a stream"):
        open_data(node | {"workers": 2}, None, Peers(), ExitStack())

    def feed(peers):
        data = Data(Stream(Counting([99, 0], peers.rank), "train", peers), None)
        return TrainFeed(data, Layout(8, peers.rank, 2), 0, peers, 0)

    assert all("empty on rank 1" in str(error) for error in on_ranks(2, feed))
    for source, message in [(iter(indexed(3)), "state_dict"), (Opaque(3), "can't be saved")]:
        with pytest.raises(Exception, match=message):
            Stream(source, "eval", Peers())


@pytest.mark.slow
def test_a_shared_stream_resumes_exactly_and_on_any_number_of_ranks(shared_run, tmp_path):
    job = (*PLAIN, *custom("Counting", 32 * 33 + 5, 200))
    reference, run = shared_run(*job), Run(tmp_path / "run", *job)
    assert (reference.result["status"], reference.result["step"]) == ("finished", 34)
    assert reference.result["metrics"]["eval/examples"] == 200
    run.train(fault=Fault("SIGTERM", "step", 13), code=75)
    wider = run.copy(tmp_path / "wider")
    assert (
        "Resuming from step" in run.train(fault=Fault("SIGTERM", "evaluation", 5), code=75).output
    )
    assert "Continuing the evaluation" in run.train().output
    run.assert_equals(reference)
    wider.train("cluster.processes=2", "train.monitor=eval/accuracy", "run.allow_changes=[train]")
    assert (wider.result["step"], wider.result["metrics"]["eval/examples"]) == (34, 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [
        "plain",
        *(pytest.param(*b.values, marks=[*b.marks, pytest.mark.exhaustive]) for b in backends()),
    ],
)
def test_ranks_with_their_own_streams_end_together_and_resume_exactly(
    backend, shared_run, tmp_path
):
    job = (*tiny(backend), *custom("Counting", "[900,403]", "[0,70]"), "cluster.processes=2")
    reference, run = shared_run(*job), Run(tmp_path / "run", *job)
    assert (reference.result["status"], reference.result["step"]) == ("finished", 26)
    assert reference.result["metrics"]["eval/examples"] == 70
    run.train(fault=Fault("SIGKILL", "step", 24, rank=1), code=1)
    run.assert_failed(1, "step", "killed by SIGKILL")
    files = run.files()
    assert (
        "can't be divided anew"
        in run.train(
            "cluster.processes=1", "data.eval.size=[70]", "run.allow_changes=[data]", code=2
        ).output
    )
    assert run.files() == files
    assert "Resuming from step" in run.train().output
    run.assert_equals(reference)


@pytest.mark.slow
def test_divided_streams_need_ranks_that_agree_on_their_end(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *custom("Counting", "[99,99]", 9), "cluster.processes=2")
    assert "data_readiness=strict" in run.train("data_readiness=none", code=2).output
