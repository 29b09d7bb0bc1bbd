"""What a step reports: values that merge exactly across microbatches, ranks and steps.

A step fills them with its framework's arrays. They merge on the host, in float64 and int64. For a
metric of your own, subclass `Stat` as a dataclass whose fields are all arrays or numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from trainkeel.base.arrays import at_least_32_bits, widen, zero_unweighted

__all__ = [
    "Accuracy",
    "Concat",
    "Confusion",
    "Histogram",
    "Image",
    "Loss",
    "Max",
    "Mean",
    "Min",
    "Predictions",
    "Stat",
    "Stats",
    "Sum",
    "Text",
    "Work",
]

Stats = dict[str, Any]  # a name to a Stat, to a list of them (one a microbatch), or to a Summary
SKIPPED = "(skipped)"  # the name of a Max by which a runtime says that a step made no update


@dataclass
class Stat:
    better: ClassVar[Literal["min", "max"] | None] = None

    def merge(self, other: Self) -> Self:
        """Adds field by field, unless overridden."""
        return type(self)(**{k: v + getattr(other, k) for k, v in vars(self).items()})

    def compute(self) -> Any:
        raise NotImplementedError

    def report(self, name: str) -> dict[str, Any]:
        """Override this to give several values from one state."""
        return {name: self.compute()}

    def on_host(self, fetch: Callable[[Any], np.ndarray]) -> Self:
        return type(self)(**{k: widen(fetch(v)) for k, v in vars(self).items()})


@dataclass
class Sum(Stat):
    value: Any

    def compute(self) -> Any:
        return self.value


class Max(Sum):
    def merge(self, other: Self) -> Self:
        return replace(self, value=np.maximum(self.value, other.value))


class Min(Sum):
    def merge(self, other: Self) -> Self:
        return replace(self, value=np.minimum(self.value, other.value))


class LatestValue(Sum):
    """For what all ranks have alike. Of a logging window, the last step's is reported."""

    def merge(self, other: Self) -> Self:
        return other


@dataclass
class Work(Stat):
    """What a step got through. Named "work", it is logged as rates under perf/."""

    tokens: Any = 0
    flops: Any = 0

    def report(self, name: str) -> dict[str, Any]:
        return {}


@dataclass
class Mean(Stat):
    total: Any
    weight: Any

    @classmethod
    def of(cls, values: Any, weights: Any) -> Self:
        """The weighted mean of `values`. For one value an example, the weights are the mask.

        A value of weight 0 doesn't count, even if it is NaN. Sums are in float32 or wider.
        """
        if values.shape != weights.shape:
            raise ValueError(
                f"values of shape {tuple(values.shape)} need weights of the same shape, "
                f"not {tuple(weights.shape)}"
            )
        values, weights = at_least_32_bits(values), at_least_32_bits(weights)
        return cls((zero_unweighted(values, weights) * weights).sum(), weights.sum())

    def compute(self) -> Any:
        if np.ndim(self.weight):  # a mean for each class, say
            return self.total / np.where(self.weight == 0, np.nan, self.weight)
        return self.total / self.weight if self.weight else None


class Loss(Mean):
    better = "min"


class Accuracy(Mean):
    better = "max"


@dataclass
class Confusion(Stat):
    """`counts[label, prediction]`. Reports the matrix, and `macro_f1` beside it."""

    counts: Any
    better = "max"

    def compute(self) -> np.ndarray:
        return np.rint(self.counts).astype(np.int64)

    def report(self, name: str) -> dict[str, Any]:
        counts = self.compute()
        mentions = counts.sum(0) + counts.sum(1)
        seen = mentions > 0  # as in scikit-learn, a class that never occurs is left out
        f1 = 2 * np.diag(counts)[seen] / mentions[seen]
        return {name: counts, name.removesuffix("confusion") + "macro_f1": f1.mean()}


@dataclass
class Concat(Stat):
    """The rows of `values` whose mask is set, in order. Subclass it for a median or an AUC."""

    values: Any
    mask: Any = None

    def on_host(self, fetch: Callable[[Any], np.ndarray]) -> Self:
        values = widen(fetch(self.values))
        if self.mask is not None:
            values = values[fetch(self.mask) > 0]
        return replace(self, values=values, mask=None)

    def merge(self, other: Self) -> Self:
        return replace(self, values=np.concatenate([self.values, other.values]))

    def compute(self) -> Any:
        return self.values


class Predictions(Concat):
    """One row an example. An evaluation writes these to a file, and doesn't keep them in memory."""


@dataclass
class Summary:
    """Goes to the loggers as it is. Of a logging window, the last one is shown."""

    value: Any


class Image(Summary):
    """(height, width), (height, width, channels) or a batch of those; uint8, or floats 0 to 1."""


class Histogram(Summary):
    """Values of any shape."""


class Text(Summary):
    """A string."""
