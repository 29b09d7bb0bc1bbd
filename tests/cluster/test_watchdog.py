"""The watchdogs of many ranks, as threads, at the slow pace of a large job."""

import queue
import threading

import pytest

from tests.cluster.threads import Shelf, Store
from trainkeel.cluster import Peers
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.watchdog import Watchdog

RANKS, TIMEOUT = 12, 3


class Freezing(Store):
    """Once frozen, the rank is no longer heard, and hears nothing."""

    frozen = False

    def set(self, key, value, confirm=False):
        if self.frozen:
            threading.Event().wait()
        super().set(key, value)

    def get(self, key, timeout=0.0):
        value = super().get(key, timeout)
        if self.frozen:
            threading.Event().wait()
        return value


@pytest.mark.parametrize("silent", [7, 0], ids=["a rank", "rank 0, whose store lives on"])
def test_every_rank_names_the_one_that_falls_silent(silent, monkeypatch):
    monkeypatch.setattr("trainkeel.cluster.watchdog.BEATS_A_SECOND", RANKS)
    shelf, verdicts, watchdogs = Shelf(), queue.SimpleQueue(), []
    stores = [Freezing(shelf, rank) for rank in range(RANKS)]
    for store in stores:

        def end(failure, report, rank=store.rank):
            verdicts.put((rank, failure, report))

        # A frozen process notices nothing itself.
        watchdogs.append(Watchdog(Activity(), 600 if store.rank == silent else TIMEOUT, 600, end))
        watchdogs[-1].watch(Peers(store.rank, RANKS, store), sibling=store.rank + 1)
    try:
        with pytest.raises(queue.Empty):
            verdicts.get(timeout=TIMEOUT + 0.5)
        stores[silent].frozen = True
        ended = [verdicts.get(timeout=60) for _ in range(RANKS - 1)]
    finally:
        for watchdog in watchdogs:
            watchdog._stopped.set()
    assert {failure.rank for _, failure, _ in ended} == {silent}
    (reported,) = [failure for _, failure, report in ended if report]
    assert f"no heartbeat for {TIMEOUT} s" in reported.message
