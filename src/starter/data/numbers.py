"""`data=none`: examples that are only numbers, for a task that makes its own batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from trainkeel.data import Batch, Data

FIRST_FOR_EVALUATION = 2**30  # so that all numbers fit JAX's 32 bits


def numbers(eval_examples: PositiveInt = 1024) -> Data:
    return Data(Numbers(0, FIRST_FOR_EVALUATION), Numbers(FIRST_FOR_EVALUATION, eval_examples))


@dataclass
class Numbers:
    first: int
    count: int
    uses_rng = False  # so it may be read beside the steps

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Batch:
        return {"index": np.int32(self.first + index)}

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return {"index": self.first + np.array(indices, np.int32)}
