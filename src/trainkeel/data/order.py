"""The order of training examples, as a pure function of the seed and the position."""

import numpy as np

_ROUNDS = 6
_BLOCK = 16384  # positions worked out at a time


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
