"""What task=regress shares among the backends."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from trainkeel import UsageError
from trainkeel.stats import Loss, Predictions, Stat, Stats
from trainkeel.task import Setup


def with_outputs(setup: Setup) -> Setup:
    """A model that takes `num_classes` gets the number of targets for it."""
    setup.data.require("inputs", "label", hint="task=regress is for data=table and data=arrays.")
    if setup.data.num_classes is not None:
        raise UsageError(
            "task=regress predicts numbers, but this data has classes. Use data=table or "
            "data=arrays with data.regress=true, or leave data.num_classes out."
        )
    if getattr(setup.model, "keywords", {}).get("num_classes", 0) is not None:
        return setup
    targets = math.prod(setup.data.shapes["label"])
    return replace(setup, model=partial(setup.model, num_classes=targets))


def check_outputs(outputs: tuple[int, ...], labels: tuple[int, ...]) -> None:
    if math.prod(outputs) != math.prod(labels):
        raise UsageError(
            f"The model gives outputs {tuple(outputs)} for labels {tuple(labels)}. It must give "
            "one number for each target."
        )


def scores(outputs: Any, label: Any, mask: Any, mean: Any, std: Any) -> Stats:
    """In the label's own units, from `outputs` in the scaled ones."""
    scaled = (label - mean) / std
    errors, rows = outputs - scaled, len(mask)
    squares, scaled = (errors**2).reshape(rows, -1), scaled.reshape(rows, -1)
    errors, weights = (errors * std).reshape(rows, -1), mask[:, None]
    return {
        "loss": Loss.of((errors**2).mean(1), mask),
        "mae": Loss.of(abs(errors).mean(1), mask),
        "r2": R2(mask.sum(), *((x * weights).sum(0) for x in (scaled, scaled**2, squares))),
        "label": Predictions(label, mask),
        "prediction": Predictions(outputs * std + mean, mask),
    }


@dataclass
class R2(Stat):
    """The share of the labels' variance that is explained, averaged over the targets that vary."""

    count: Any
    total: Any  # of the labels
    squares: Any  # of the labels
    squared_errors: Any
    better = "max"

    def compute(self) -> float | None:
        spread = self.squares - self.total**2 / self.count
        varies = spread > 1e-6 * self.squares  # less is float32's rounding
        if not varies.any():
            return None
        return float(np.mean(1 - self.squared_errors[varies] / spread[varies]))
