"""A researcher's own code, for test_jax_jobs.py."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from starter.jax.classify import Classify
from trainkeel.backends.jax import Descent, LossTask
from trainkeel.stats import Loss, Max


class FineTune(Classify):
    def __init__(self, setup, frozen):
        super().__init__(setup)
        mask = {name: name.startswith(tuple(frozen)) for name in self.network.trainable}
        optimizer = optax.selective_transform(setup.optimizer(), freeze_mask=mask)
        self.descent = Descent(self.network, setup, optimizer)

    def make_model(self, rngs):
        model = super().make_model(rngs)
        model.log_temperature = nnx.Param(jnp.zeros(()))
        return model

    def logits(self, model, batch):
        return super().logits(model, batch) * jnp.exp(-model.log_temperature[...])


class Unseeded(Classify):
    """Draws an orthogonal matrix, which shards from different draws wouldn't make."""

    def make_model(self, rngs):
        model = super().make_model(rngs)
        drawn = np.linalg.qr(np.random.default_rng().normal(size=(4, 4)))[0]
        model.rotation = nnx.Variable(jnp.float32(drawn))
        return model


class Drifting(Classify):
    def init(self, rng):
        return super().init(rng) | {"tally": jnp.zeros(())}

    def train_step(self, state, batch, rng):
        state, stats = super().train_step(state, batch, rng)
        return state | {"tally": state["tally"] + jax.process_index()}, stats


class Latest(LossTask):
    def loss(self, model, batch):
        outputs = model(batch["inputs"] / 1e9)[:, 0]
        return {"loss": Loss.of(outputs**2, batch["mask"]), "latest": Max(batch["inputs"].max())}
