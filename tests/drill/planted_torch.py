"""Tasks with the mistakes that the drill must catch."""

import itertools
import random

import torch

from starter.torch.classify import Classify

STEPS = itertools.count(1)


class CountsOutside(Classify):
    def train_step(self, state, batch, rng):
        faded_in = batch | {"inputs": batch["inputs"] * next(STEPS) / 10}
        return super().train_step(state, faded_in, rng)


class UnseededStep(Classify):
    def loss(self, model, batch):
        return super().loss(model, batch | {"inputs": batch["inputs"] * random.Random().random()})


class CountsPadding(Classify):
    def metrics(self, model, batch):
        return super().metrics(model, batch | {"mask": torch.ones_like(batch["mask"])})


class Forgetful:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, saved):
        pass


class DoesNotRestore(Classify):
    def init(self, rng):
        return super().init(rng) | {"counter": Forgetful()}

    def train_step(self, state, batch, rng):
        state["counter"].count += 1
        return super().train_step(state, batch, rng)
