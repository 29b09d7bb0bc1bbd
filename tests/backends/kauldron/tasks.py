"""Tasks as a user would write them for backend=jax."""

import traceback

import jax
import jax.numpy as jnp
import optax

from trainkeel.backends.jax import LossTask
from trainkeel.stats import Loss, Max

jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the cost


class Noisy(LossTask):
    """Names rng, step and index, and reads a plain attribute that changes during the run."""

    every, noise = 6, 0.5

    def after_step(self, run):
        self.noise /= 2

    def loss(self, model, batch, rng, step, index):
        x = batch["inputs"].reshape(len(index), -1)
        x += self.noise * jax.random.normal(rng, x.shape) + jnp.sin(index + step)[:, None] / 10
        losses = optax.softmax_cross_entropy_with_integer_labels(model(x), batch["label"])
        callers = [frame.name for frame in traceback.extract_stack()]
        return {
            "loss": Loss.of(losses, batch["mask"]),
            "by_kauldron": Max(int("forward_with_loss" in callers)),
        }


class TwoUpdates(Noisy):
    every = 100

    def train_step(self, state, batch, rng, step):
        for key in jax.random.split(rng):
            state, stats = super().train_step(state, batch, key)
        return state, stats | {"number": Max(step)}
