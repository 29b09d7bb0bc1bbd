"""Sources, and a task on the plain backend, with the mistakes that the drill must catch."""

import itertools
import os

import numpy as np

from tests.samples.plain import Softmax

STEPS = itertools.count(1)


class Points:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return np.random.default_rng(index).normal(size=4), index % 2


class OwnNoise(Points):
    """With a seed, two undisturbed runs agree, and only a resume shows the mistake."""

    def __init__(self, seed=None):
        self.seed = seed

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        self.seed = self.seed if self.seed is None else self.seed + 1
        return inputs + np.random.default_rng(self.seed).normal(size=4), label


class ShiftedByRank(Points):
    def __init__(self, only=None):
        self.only = only

    def __getitem__(self, index):
        shift = int(os.environ["RANK"]) if self.only in (None, index) else 0
        return super().__getitem__(index + shift)


class FadesInLate(Softmax):
    """Its count matters only in its third step, so the step after a resume shows nothing."""

    def train_step(self, state, batch, rng):
        scale = 1 + (next(STEPS) == 3)
        return super().train_step(state, batch | {"inputs": batch["inputs"] * scale}, rng)
