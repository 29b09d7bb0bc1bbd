"""The perf/ values of a logging window, and naming a rank that holds the others up."""

import logging
import resource
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from trainkeel.cluster import merging
from trainkeel.safety.allgather import StatsAllgather

if TYPE_CHECKING:
    from trainkeel.engine.trainer import Trainer

log = logging.getLogger(__name__)

STRAGGLER_FACTOR = 1.5  # times the fastest rank's work
STRAGGLER_SECONDS = 1.0  # that it must also have cost the window
# The makers' figures for dense bf16, in teraFLOPs a second, by the name that a device reports.
PEAKS = {
    "NVIDIA A100": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA B200": 2250,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


class Performance:
    def __init__(self, trainer: "Trainer", stats: StatsAllgather, reporters: Iterable[Any]) -> None:
        """A reporter that has `host_stats()` adds its own figures."""
        self._runtime, self._activity = trainer.runtime, trainer.activity
        self._readiness, self._stats = trainer.readiness, stats
        self._reporters = [r for r in reporters if hasattr(r, "host_stats")]
        self._trainer, self._batch_size = trainer, trainer.config.train.batch_size
        peak = trainer.config.cluster.peak_flops or peak_flops(self._runtime.device_kind)
        self._peak = peak * self._runtime.devices * self._runtime.peers.size
        self._computing, self._waited = 0.0, self._runtime.seconds_waiting_for_ranks
        self._before = self._clocks()
        self._step = trainer.progress.step
        self._straggled = 0

    def note_update(self) -> None:
        """Counts the update that has just returned as this rank's own work, unless it compiled.

        The rest of the phase "step" doesn't count, since there a rank waits for slower ones.
        """
        waited, self._waited = self._waited, self._runtime.seconds_waiting_for_ranks
        if self._activity.phase == "step":
            self._computing += time.monotonic() - self._activity.since - (self._waited - waited)

    def row(self, step: int) -> dict[str, Any]:
        now, peers = self._clocks(), self._runtime.peers
        spent = {name: now[name] - self._before[name] for name in now}
        steps, self._before, self._step = max(step - self._step, 1), now, step
        own = spent["own"]
        mine = {
            "step_time": (spent["step"] + spent["hooks"] + spent["read"]) / steps,
            "data_wait": spent["read"] / steps,
            "peak_memory": _peak_host_memory(),
            "peak_device_memory": self._runtime.monitor.peak_memory(),
        }
        most, longest, least = self._stats.gather((mine, own, -own), "max", label="perf")
        row = {name: value for name, value in most.items() if value is not None}
        row["steps_per_second"] = speed = 1 / max(row["step_time"], 1e-9)
        row["examples_per_second"] = speed * (spent["examples"] / steps or self._batch_size)
        if spent["tokens"]:
            row["tokens_per_second"] = speed * spent["tokens"] / steps
        if spent["flops"] and self._peak:
            row["mfu"] = speed * spent["flops"] / steps / self._peak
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
        # A hook that reads an array waits for the steps before it, so its time counts as theirs.
        in_hooks = sum(spent for phase, spent in seconds.items() if phase.endswith("after_step)"))
        return {
            "step": seconds["step"] + seconds["compile"],
            "hooks": in_hooks,
            # An epoch's last batch is short. A stream's batches are full, and aren't counted.
            "examples": position if isinstance(position := self._trainer.feed.position, int) else 0,
            "read": seconds["read"],
            "own": self._readiness.reading_seconds() + self._computing,
            **vars(self._trainer.work),
        }

    def _warn(self, rank: int, slowest: float, fastest: float) -> None:
        self._straggled += 1
        if self._runtime.peers.rank == 0 and self._straggled.bit_count() == 1:
            log.warning(
                f"Rank {rank} is a straggler: it read and computed for {slowest:.1f} s of the "
                f"last window, and the fastest rank for {fastest:.1f} s."
            )


def peak_flops(device_kind: str) -> float:
    """Returns 0 if unknown. An A100's name goes on with its form and memory, after a dash."""
    return PEAKS.get(device_kind.partition("-")[0], 0) * 1e12


def _peak_host_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
