"""The layers' own APIs, on framework-free ranks."""

import json
import threading
from collections import namedtuple

import numpy as np
import pytest

from tests.cluster.threads import on_ranks
from trainkeel import UsageError
from trainkeel.cluster import CollectiveError, Peers
from trainkeel.loggers import Logger, isolated
from trainkeel.safety import CheckpointedEvaluator, DataReadiness, SafeMetricWriter, StatsAllgather
from trainkeel.stats import Concat, Image, Mean, Predictions


@pytest.mark.parametrize("seed", range(6))
def test_allgather_equals_numpy_on_ragged_rows(seed):
    rng = np.random.default_rng(seed)
    size = 1 + seed
    parts = [rng.integers(-(2**50), 2**50, (rng.integers(r == 0, 4), 2)) for r in range(size)]
    pooled = np.concatenate(parts)
    expected = {op: getattr(pooled, op)(0) for op in ("max", "min", "sum")} | {"concat": pooled}
    expected["mean"] = pooled.sum(0) / len(pooled)

    def gather(peers):
        part = parts[peers.rank]
        mine = {"x": [part if len(part) or peers.rank % 2 else None]}
        return {op: StatsAllgather(peers).gather(mine, op)["x"][0] for op in expected}

    for result in on_ranks(size, gather):
        for op, value in expected.items():
            np.testing.assert_array_equal(result[op], value, strict=True)


@pytest.mark.parametrize("size", [1, 3])
def test_allgather_returns_the_type_it_was_given(size):
    pair = namedtuple("pair", "a b")
    given = pair(2**62 + 1, {"f": 0.1, "np": np.float32(2), "list": [1, 5], "none": None})
    for result in on_ranks(size, lambda p: StatsAllgather(p).gather(given, "max")):
        assert result == pair(2**62 + 1, {"f": 0.1, "np": 2, "list": 5, "none": None})
        assert [type(v) for v in (result, result.a, result.b["np"])] == [pair, int, np.float32]
    sums = on_ranks(size, lambda p: StatsAllgather(p).gather([1, 2], "sum", elementwise=True))
    assert sums == [[size, 2 * size]] * size


@pytest.mark.parametrize(
    ("odd", "message"), [({"a": "text"}, "values['a'] is a str"), ({"b": 1}, "only some ranks")]
)
def test_allgather_errors_reach_every_rank(odd, message):
    errors = on_ranks(
        3, lambda p: StatsAllgather(p).gather(odd if p.rank == 2 else {"a": 1}, "sum")
    )
    assert all(
        isinstance(e, CollectiveError) and message in str(e) and e.ranks == (2,) for e in errors
    )


def test_no_rank_gets_a_batch_that_another_failed_to_read():
    def batches(rank):
        for step in range(1, 100):
            if (rank, step) == (2, 71):
                raise KeyError("shard 9")
            yield {"x": np.full(2, step)}

    def consume(peers):
        steps = []
        with pytest.raises(CollectiveError) as caught:
            steps.extend(
                int(batch["x"][0]) for batch in DataReadiness(peers).watch(batches(peers.rank))
            )
        return steps, str(caught.value), type(caught.value.__cause__)

    message = "rank 2 couldn't read step 71: KeyError: 'shard 9'"
    causes = [type(None), type(None), KeyError]
    assert on_ranks(3, consume) == [(list(range(1, 71)), message, cause) for cause in causes]


def test_fetch_reads_in_the_calling_thread_and_never_ahead():
    def consume(peers):
        reads = []
        batches = (
            reads.append(threading.get_ident()) or np.zeros(1 + n * peers.rank) for n in (0, 1)
        )
        readiness = DataReadiness(peers)
        readiness.fetch(batches, 1)
        assert reads == [threading.get_ident()]
        readiness.fetch(batches, 2)

    assert all("step 2 differ across ranks" in str(error) for error in on_ranks(2, consume))


class Median(Concat):
    def compute(self):
        return np.median(self.values)


VALUES = np.random.default_rng(0).normal(size=53).astype(np.float32)
SOURCE = [{"x": value} for value in VALUES]


def counting(calls, scale=1, fail_after=None):
    def eval_step(batch):
        if len(calls) == fail_after:
            raise InterruptedError
        calls.append(batch)
        x, mask = batch["x"].astype(float) * scale, batch["mask"]
        return {"mean": Mean.of(x, mask), "median": Median(x, mask), "x": Predictions(x, mask)}

    return eval_step


@pytest.mark.parametrize(("size", "batch_size", "most"), [(1, 5, None), (3, 2, None), (4, 64, 3)])
def test_each_example_counts_once(size, batch_size, most, tmp_path):
    def evaluate(peers):
        evaluator = CheckpointedEvaluator(peers, tmp_path, batch_size, most, save_every=3)
        return evaluator.evaluate(counting([]), SOURCE, "weights")

    values = VALUES[:most].astype(float)
    expected = {"mean": values.mean(), "median": np.median(values), "examples": len(values)}
    assert on_ranks(size, evaluate) == [pytest.approx(expected, abs=1e-12)] * size
    (path,) = tmp_path.glob("eval/*/predictions.jsonl")
    assert [json.loads(row)["x"] for row in path.read_text().splitlines()] == values.tolist()


def test_progress_is_reused_only_for_the_same_evaluation(tmp_path):
    def batches_computed(weights=1.0, fail_after=None, source=SOURCE, batch_size=5, **more):
        calls, evaluator = [], CheckpointedEvaluator(Peers(), tmp_path, batch_size, save_every=3)
        step = counting(calls, weights, fail_after)
        result = evaluator.evaluate(step, source, {"w": np.array(weights)}, **more)
        assert result["mean"] == pytest.approx(weights * np.mean([e["x"] for e in source]), 1e-5)
        return len(calls)

    with pytest.raises(InterruptedError):
        batches_computed(fail_after=8)
    assert batches_computed(weights=2.0) == 11
    assert batches_computed(name="test") == 11
    assert batches_computed(identity="another threshold") == 11
    assert batches_computed(source=SOURCE[:50]) == 10
    assert batches_computed(source=SOURCE[::-1]) == 11
    assert batches_computed(batch_size=6) == 9
    assert batches_computed() == 5
    assert batches_computed() == 11
    with pytest.raises(InterruptedError):
        batches_computed(fail_after=8)
    for path in tmp_path.glob("eval/*/progress.msgpack"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert batches_computed() == 11
    with pytest.raises(UsageError, match="empty"):
        batches_computed(source=[])


def test_a_stalled_logger_holds_bounded_memory_and_costs_the_file_nothing(tmp_path, caplog):
    release, seen = threading.Event(), []

    class Stalled(Logger):
        def write(self, step, values):
            release.wait(60)
            seen.append(step)

    writer = SafeMetricWriter(Peers(), [Stalled()], tmp_path / "metrics.jsonl")
    image = np.zeros((4096, 1024), np.uint8)
    for step in range(40):
        writer.write(step, {"loss": np.float32(0.1), "nan": float("nan"), "image": Image(image)})
    release.set()
    writer.close()
    assert 1 < len(seen) <= isolated.MOST_BYTES_WAITING // image.nbytes + 1
    assert f"missed {40 - len(seen)} rows" in caplog.text
    rows = [json.loads(row) for row in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert rows == [{"step": n, "loss": float(np.float32(0.1)), "nan": None} for n in range(40)]


def test_the_overview_needs_shapes_alone():
    shaped = namedtuple("shaped", "shape dtype")
    parameters = {"kernel": shaped((10**6, 10**6), "float32"), "bias": shaped((7,), "float32")}
    assert SafeMetricWriter(Peers()).write_overview(0, parameters) == 10**12 + 7
