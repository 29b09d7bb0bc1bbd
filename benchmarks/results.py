"""A line of the table."""

import operator
from dataclasses import dataclass
from statistics import median

COLUMNS = "Measure", "Ours", "Peer", "Ratio", "Spread", "Target", "Met"
HEADER = f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|"
COMPARISONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}


@dataclass
class Result:
    measure: str
    unit: str
    ours: list[float]
    peer: list[float] | None = None  # one for each of ours
    target: tuple[str, float] | None = None  # on the ratio, or with no peer, on ours itself
    loss_gap: float | None = None

    @property
    def figures(self) -> list[float]:
        if self.peer is None:
            return self.ours
        return [a / b for a, b in zip(self.ours, self.peer, strict=True)]

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return COMPARISONS[self.target[0]](median(self.figures), self.target[1])

    def line(self) -> str:
        figures, show = self.figures, "{:.3f}".format if self.peer else _number
        cells = [
            self.measure,
            f"{_number(median(self.ours))} {self.unit}",
            f"{_number(median(self.peer))} {self.unit}" if self.peer else "",
            show(median(figures)) if self.peer else "",
            f"{show(min(figures))} to {show(max(figures))}" if len(figures) > 1 else "",
            f"{self.target[0]} {self.target[1]:g}" if self.target else "",
            {True: "yes", False: "**no**", None: ""}[self.met],
        ]
        return f"| {' | '.join(cell.strip() for cell in cells)} |"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
