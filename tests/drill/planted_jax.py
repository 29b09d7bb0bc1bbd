"""Tasks with the mistakes that the drill must catch."""

import jax
import numpy as np

from starter.jax.classify import Classify


class CountsOutside(Classify):
    def __init__(self, setup):
        super().__init__(setup)
        self.steps_seen = jax.new_ref(np.float32(0))

    def train_step(self, state, batch, rng):
        self.steps_seen[...] += 1
        faded_in = batch | {"inputs": batch["inputs"] * self.steps_seen[...] / 10}
        return super().train_step(state, faded_in, rng)
