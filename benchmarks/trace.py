"""What was seen of one process, and the figures that follow from it."""

from dataclasses import dataclass, field

from benchmarks.marks import Mark

CHECKED_WINDOWS = 2  # later ones drift apart, as training amplifies rounding
LOSS_TOLERANCE = 0.01


class BenchmarkError(Exception):
    pass


@dataclass
class Trace:
    began: float
    marks: list[Mark] = field(default_factory=list)
    memory: list[tuple[float, int]] = field(default_factory=list)  # times, and private bytes

    def of(self, kind: str) -> list[Mark]:
        return [mark for mark in self.marks if mark["kind"] == kind]

    def steady(self, warm_up: float, kind: str = "train") -> list[Mark]:
        """The marks from `warm_up` seconds after the first, which follows compilation."""
        marks = self.of(kind)
        return [mark for mark in marks if mark["time"] >= marks[0]["time"] + warm_up]

    def rate(self, warm_up: float, kind: str = "train") -> float:
        """Steps a second by the wall clock, over whole windows."""
        first, *_, last = self.steady(warm_up, kind)
        return (last["step"] - first["step"]) / (last["time"] - first["time"])

    def seconds_to_first_step(self, rate: float) -> float:
        """Until the first logged row, less its window's later steps and work for the harness."""
        row, start = self.of("train")[0], sum(mark["step"] for mark in self.of("start"))
        aside = sum(mark["seconds"] for mark in self.of("aside"))
        return row["time"] - self.began - aside - (row["step"] - start - 1) / rate

    def memory_at(self, moment: float) -> int:
        return [size for time, size in self.memory if time <= moment][-1]

    def peak_memory(self, start: float = 0.0, end: float = float("inf")) -> int:
        return max(size for time, size in self.memory if start <= time <= end)


def loss_gap(ours: Trace, peer: Trace, kind: str = "train") -> float:
    """The largest relative difference in the first windows. Raises if the work wasn't the same."""
    gaps = []
    for a, b in zip(ours.of(kind)[:CHECKED_WINDOWS], peer.of(kind)[:CHECKED_WINDOWS], strict=True):
        gaps.append(abs(a["loss"] / b["loss"] - 1))
        if a["step"] != b["step"] or not gaps[-1] <= LOSS_TOLERANCE:
            raise BenchmarkError(
                f"the losses disagree: ours is {a['loss']} at step {a['step']}, and the peer's "
                f"{b['loss']} at step {b['step']}"
            )
    return max(gaps)
