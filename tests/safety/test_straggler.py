"""What counts as a rank's own work, on a clock that the test moves."""

import time
from types import SimpleNamespace as Fake

import pytest

from trainkeel.cluster.activity import Activity
from trainkeel.cluster.peers import Peers
from trainkeel.engine.performance import Performance
from trainkeel.engine.runtime import DeviceMonitor
from trainkeel.stats import Work


class BesideAnIdleRank:
    peers = Peers()

    def gather(self, values, op, label):
        return values if op == "min" else (*values[:2], 0.0)


@pytest.mark.parametrize(
    ("where", "is_blamed"),
    [
        ("computing", True),
        ("reading", True),
        ("compiling", False),
        ("in a collective", False),
        ("after the update", False),  # as for the stats, while another rank still compiles
    ],
)
def test_a_rank_is_blamed_only_for_its_own_work(where, is_blamed, monkeypatch):
    clock = Fake(now=0.0, reading=0.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    runtime = Fake(peers=Peers(), devices=1, device_kind="cpu", monitor=DeviceMonitor())
    runtime.seconds_waiting_for_ranks = 0.0
    trainer = Fake(runtime=runtime, activity=Activity(), work=Work(), progress=Fake(step=0))
    trainer.config = Fake(train=Fake(batch_size=8), cluster=Fake(peak_flops=None))
    trainer.readiness, trainer.feed = Fake(reading_seconds=lambda: clock.reading), Fake(position=0)
    performance = Performance(trainer, BesideAnIdleRank(), [])

    trainer.activity.enter("compile" if where == "compiling" else "step")
    clock.now += 5 * (where in ("computing", "compiling", "in a collective"))
    clock.reading += 5 * (where == "reading")
    runtime.seconds_waiting_for_ranks += 5 * (where == "in a collective")
    performance.note_update()
    clock.now += 5 * (where == "after the update")
    trainer.activity.enter("log")
    assert ("perf/straggler" in performance.row(1)) == is_blamed
