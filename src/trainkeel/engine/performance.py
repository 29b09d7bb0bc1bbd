"""The perf/ values of a logging window, and naming a rank that holds the others up."""

import logging
import resource
import sys
from collections.abc import Iterable
from typing import Any

from trainkeel.cluster import merging
from trainkeel.engine.stepper import Stepper
from trainkeel.safety.allgather import StatsAllgather

log = logging.getLogger(__name__)

STRAGGLER_FACTOR = 1.5  # times the fastest rank's work
STRAGGLER_SECONDS = 1.0  # that it must also have cost the window


class Performance:
    def __init__(self, stepper: Stepper, stats: StatsAllgather, reporters: Iterable[Any]) -> None:
        """Those of `reporters` that have `host_stats()` add their own figures."""
        self._runtime, self._activity = stepper.runtime, stepper.activity
        self._readiness, self._stats = stepper.readiness, stats
        self._reporters = [r for r in reporters if hasattr(r, "host_stats")]
        self._before = self._clocks()
        self._step = stepper.progress.step
        self._straggled = 0

    def row(self, step: int) -> dict[str, Any]:
        now, peers = self._clocks(), self._runtime.peers
        spent = {name: now[name] - self._before[name] for name in now}
        steps, self._before, self._step = max(step - self._step, 1), now, step
        own = spent["step"] - spent["others"] + spent["reading"]
        mine = {
            "step_time": (spent["step"] + spent["read"]) / steps,
            "data_wait": spent["read"] / steps,
            "peak_memory": _peak_host_memory(),
            "peak_device_memory": self._runtime.peak_device_memory(),
        }
        most, longest, least = self._stats.gather((mine, own, -own), "max", label="perf")
        row = {name: value for name, value in most.items() if value is not None}
        row["steps_per_second"] = 1 / max(row["step_time"], 1e-9)
        if longest > STRAGGLER_FACTOR * -least and longest + least > STRAGGLER_SECONDS:
            me = peers.rank if own == longest else None
            row["straggler"] = self._stats.gather(me, "min", label="straggler")
            self._warn(int(row["straggler"]), longest, -least)
        if self._reporters:
            extra = {k: v for r in self._reporters for k, v in r.host_stats().items()}
            row |= merging.report(merging.gather([extra], self._stats.peers)[0])
        if self._stats.peers.size < peers.size:
            log.debug(f"This rank's figures at step {step}: {row}")
        return {f"perf/{name}": value for name, value in row.items()}

    def _clocks(self) -> dict[str, float]:
        seconds = self._activity.seconds
        return {
            "step": seconds["step"] + seconds["compile"],
            "read": seconds["read"],
            "reading": self._readiness.reading_seconds(),
            "others": self._runtime.seconds_waiting_for_ranks,
        }

    def _warn(self, rank: int, slowest: float, fastest: float) -> None:
        self._straggled += 1
        if self._runtime.peers.rank == 0 and self._straggled.bit_count() == 1:
            log.warning(
                f"Rank {rank} is a straggler: it read and computed for {slowest:.1f} s of the "
                f"last window, and the fastest rank for {fastest:.1f} s."
            )


def _peak_host_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
