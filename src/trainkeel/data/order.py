"""The order of training examples, as a pure function of the seed and the position."""

from typing import Any

import numpy as np

from trainkeel.base import wire
from trainkeel.base.arrays import to_numpy
from trainkeel.base.errors import UsageError

_ROUNDS = 6
_BLOCK = 16384  # positions worked out at a time


def training_order(source: Any, seed: int) -> Any:
    """Returns an object with `indices(start, stop)`, and `length`, the positions in one epoch."""
    if callable(own := getattr(source, "training_order", None)):
        return own(seed)
    weights = _sample_weights(source)
    return Shuffled(len(source), seed) if weights is None else Sampled(weights, seed)


def identify_weights(source: Any) -> dict[str, str]:
    """Returns what a train set's `sample_weights` add to its identity."""
    weights = _sample_weights(source)
    return {} if weights is None else {"sample_weights": wire.digest(weights)}


def _sample_weights(source: Any) -> np.ndarray | None:
    if (given := getattr(source, "sample_weights", None)) is None:
        return None
    try:
        weights = to_numpy(given).astype(np.float64)
    except (TypeError, ValueError):
        raise UsageError(
            f"sample_weights must be an array of numbers, not this {type(given).__name__}."
        ) from None
    if weights.shape != (len(source),):
        raise UsageError(
            f"sample_weights has shape {weights.shape}, but must have one weight for each of the "
            f"{len(source):,} examples. For weights by class, use class_weights[labels]."
        )
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise UsageError(
            f"sample_weights[{bad[0]}] is {weights[bad[0]]}. Weights must be finite, and 0 or more."
        )
    if not weights.any():
        raise UsageError("All of sample_weights are 0. Give some examples a weight above 0.")
    return weights


class Sampled:
    """Draws with replacement, in proportion to the weights."""

    length = 1  # an example may come again at any time, so each position has its own random numbers

    def __init__(self, weights: np.ndarray, seed: int) -> None:
        sums = np.cumsum(weights / weights.max())
        self._bounds, self._key = sums / sums[-1], _mix(np.array([seed], np.uint64))

    def indices(self, start: int, stop: int) -> np.ndarray:
        bits = _mix(_mix(np.arange(start, stop, dtype=np.uint64)) + self._key)
        return np.searchsorted(self._bounds, (bits >> np.uint64(11)) * 2.0**-53, side="right")


class Shuffled:
    """Epoch after epoch, each in an order of its own, in memory that doesn't grow with the data."""

    def __init__(self, length: int, seed: int) -> None:
        self.length = length
        self._seed = np.uint64(seed)
        self._half = np.uint64(max(2, -(-(length - 1).bit_length() // 2)))
        self._start = 0
        self._block = np.empty(0, np.int64)

    def indices(self, start: int, stop: int) -> np.ndarray:
        if not self._start <= start <= stop <= self._start + len(self._block):
            positions = np.arange(start, max(stop, start + _BLOCK), dtype=np.uint64)
            self._start, self._block = start, self._permute(positions)
        return self._block[start - self._start : stop - self._start]

    def _permute(self, positions: np.ndarray) -> np.ndarray:
        epochs, values = np.divmod(positions, np.uint64(self.length))
        keys = _mix(_mix(epochs) + self._seed)
        # The cipher permutes a power of four. Applying it until a value falls in range permutes
        # the range.
        todo = np.arange(len(values))
        while len(todo):
            values[todo] = self._feistel(values[todo], keys[todo])
            todo = todo[values[todo] >= self.length]
        return values.astype(np.int64)

    def _feistel(self, values: np.ndarray, keys: np.ndarray) -> np.ndarray:
        low = (np.uint64(1) << self._half) - np.uint64(1)
        left, right = values >> self._half, values & low
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_mix(right + keys + np.uint64(turn << 32)) & low)
        return (left << self._half) | right


def _mix(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
