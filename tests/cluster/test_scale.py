"""What a rank asks of the store doesn't grow with the job, and neither does the store's load."""

import os
import time

import numpy as np
import pytest

from benchmarks.rows import scale
from tests.cluster.threads import Shelf, Store, on_ranks
from tests.data.sources import indexed
from trainkeel.base import wire
from trainkeel.cluster import Peers
from trainkeel.cluster.watchdog import Heartbeats, intervals
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.safety import Evaluator, StatsAllgather
from trainkeel.stats import Predictions

JAX_STORE_CALLS_A_SECOND = 2500  # as docs/performance.md assumes


@pytest.mark.slow
def test_a_ranks_calls_stay_flat_through_start_step_save_resume_and_failure(tmp_path):
    few, many = (scale.count(n, tmp_path / str(n), dict(os.environ)).parts for n in (8, 32))
    assert many.pop("failure")["calls"] <= 8  # rank 0 polls for as long as the others take
    for part, counts in many.items():
        slack = 1.2 if part == "step" else 1  # a slow read adds a round of agreement
        ratio = {name: count / few[part][name] / slack for name, count in counts.items()}
        assert ratio["calls"] <= 1.15, part  # the tree has 7 links for 8 ranks, and 31 for 32
        assert ratio["busiest"] <= 1.3, part  # 15 calls an exchange at most, against 12
        assert ratio["bytes"] <= 1.5, part  # a rank's own part passes through one more level


def test_only_rank_zero_reads_the_saved_positions(tmp_path):
    saved = {"position": [f"at {rank}" for rank in range(3)], "hooks": [{}]}
    (tmp_path / "0/checkpoints/5").mkdir(parents=True)
    (tmp_path / "0/checkpoints/5/progress.msgpack").write_bytes(wire.encode(saved))
    read = on_ranks(3, lambda p: Checkpoints(tmp_path / str(p.rank), None, p).read_progress(5))
    assert read[2] == {"position": ["at 0", None, "at 2"], "hooks": [{}]}


@pytest.mark.parametrize("size", [2, 256, 1024, 16_384])
def test_heartbeats_leave_most_of_the_store_free(size, caplog):
    timeout = 60  # the default
    beating, reading = intervals(size, timeout)
    assert size / beating + 3 / reading <= 0.3 * JAX_STORE_CALLS_A_SECOND
    assert 2 * beating + reading < timeout  # one beat may be lost
    Heartbeats(Peers(0, size, store=object()), timeout)
    assert not caplog.text


def test_a_timeout_too_short_for_so_many_ranks_is_reported(caplog):
    Heartbeats(Peers(0, 16_384, store=object()), timeout=10)
    assert "Raise cluster.heartbeat_timeout to 42 or more" in caplog.text


def test_many_ranks_wait_without_polling_and_name_the_absent_one():
    def arrive(peers):
        return time.sleep(0.1) if peers.rank == 20 else peers.barrier("lunch")

    shelf = Shelf()
    errors = on_ranks(24, arrive, timeout=2, shelf=shelf)
    assert {str(error) for error in errors if error} == {"rank 20 didn't reach 'lunch' within 2 s"}
    assert shelf.calls.total() / 24 < 30  # with the search for it; polling would make about 70


def predicting(peers, folder):
    def step(batch):
        return {"prediction": Predictions(np.tile(batch["inputs"], 20), batch["mask"])}

    evaluator = Evaluator(peers, folder, batch_size=peers.size)
    evaluator.evaluate(step, indexed(peers.size), "weights")
    return evaluator.latest_folder and (evaluator.latest_folder / "predictions.jsonl").read_text()


def concatenating(peers, folder):
    own = np.full((1, 120), peers.rank)
    rows = StatsAllgather(peers).gather(own, "concat", share=False)
    return None if rows is None else "".join(f"{row}\n" for row in rows[:, 0])


@pytest.mark.parametrize("work", [predicting, concatenating])
def test_rows_that_only_rank_zero_needs_go_to_no_other(work, tmp_path):
    downwards = []

    class Noting(Store):
        def set(self, key, value):
            downwards.extend([len(value)] if "/down/" in key else [])
            super().set(key, value)

    first, *others = on_ranks(32, lambda peers: work(peers, tmp_path), store=Noting)
    assert len(first.splitlines()) == 32 and others == [None] * 31
    assert max(downwards) < 480  # one row's bytes


def test_a_call_that_floods_the_store_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr("trainkeel.cluster.peers.MANY_BYTES", 50_000)
    on_ranks(8, lambda p: [p.collect("lean", bytes(1000)) for _ in range(2)])
    assert not caplog.text
    on_ranks(8, lambda p: [p.exchange("lavish", bytes(1000)) for _ in range(2)])
    assert caplog.text.count("'lavish' sends over") == 1
