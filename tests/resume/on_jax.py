import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from starter.jax.classify import Classify
from tests.resume.parts import scaled
from trainkeel.stats import Concat, Loss, Max, Mean

GENERATOR = np.random.default_rng(0)
TRACES = []


class Distinct(Concat):
    def compute(self):
        return len(set(self.values.tolist()))


def fading(input_shape, num_classes, hidden, dropout, rngs):
    layers = nnx.Dropout(dropout, rngs=rngs), nnx.Linear(input_shape[0], num_classes, rngs=rngs)
    (model := nnx.Sequential(*layers)).eval()
    return model


def normalised(input_shape, num_classes, hidden, dropout, rngs):
    layers = nnx.Linear(input_shape[0], 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
    last = nnx.Linear(8, num_classes, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Dropout(dropout, rngs=rngs), last)


class Addressed(Classify):
    """Two updates a step, a loss that reads an attribute, and noise with an address."""

    beta = 1.0

    def train_step(self, state, batch, rng):
        TRACES.append(self.beta)
        state, stats = super().train_step(super().train_step(state, batch, rng)[0], batch, rng)
        return state, stats | {"traces": Max(len(TRACES))}

    def loss(self, model, batch, step, index):
        loss, mask = super().loss(model, batch)["loss"], batch["mask"]
        return {
            "loss": Loss(loss.total * self.beta, loss.weight),
            "beta": Max(self.beta),
            "step": Max(step),
            "misplaced": Mean.of(abs(batch["inputs"][:, 0] - index), mask),
            "dropping": Max(int(not model.layers[0].deterministic)),
        }

    def metrics(self, model, batch, rng, step, index):
        mask = batch["mask"]
        return super().metrics(model, batch) | {
            "noises": Distinct(jax.random.normal(rng, mask.shape), mask),
            "indices": Distinct(index, mask),
            "at": Max(step),
        }


class WarmsUp(Classify):
    def loss(self, model, batch, step):
        return super().loss(model, scaled(batch, jnp.minimum(1, step / 10)))


class Counts(Classify):
    calls = 0

    def loss(self, model, batch):
        self.calls += 1
        return super().loss(model, scaled(batch, self.calls)) | {"calls": Max(self.calls)}


class MixesUp(Classify):
    def loss(self, model, batch):
        return super().loss(model, scaled(batch, np.random.beta(8, 2)))


class DrawsFromItsModule(Classify):
    def loss(self, model, batch):
        return super().loss(model, scaled(batch, GENERATOR.random()))


class KeepsATracer(Classify):
    average = 0.0

    def loss(self, model, batch):
        self.average = 0.9 * self.average + batch["inputs"].mean()
        return super().loss(model, batch)


class CountingLayer(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.calls = nnx.Linear(12, 4, rngs=rngs), 0

    def __call__(self, x):
        self.calls += 1
        return self.linear(x) * self.calls


class CountsOnALayer(Classify):
    def make_model(self, rngs):
        return CountingLayer(rngs)
