"""Models and tasks for tests of train.slices and train.verify_every, as a user might write them."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from trainkeel.backends.jax import LossTask
from trainkeel.stats import Accuracy, Loss


class Normalised(nnx.Module):
    def __init__(self, input_shape, num_classes, hidden, dropout, rngs):
        self.first = nnx.Linear(input_shape[0], hidden[0], rngs=rngs)
        self.norm = nnx.BatchNorm(hidden[0], momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(hidden[0], num_classes, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.gelu(self.norm(self.first(x)))))


class Skips(nnx.Module):
    """It has orthogonal weights and a scan, and one parameter is a scalar."""

    def __init__(self, input_shape, num_classes, hidden, dropout, rngs):
        init = nnx.initializers.orthogonal()
        self.first = nnx.Linear(input_shape[0], hidden[0], kernel_init=init, rngs=rngs)
        self.block = nnx.Linear(hidden[0], hidden[0], rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(hidden[0], num_classes, rngs=rngs)
        self.scale = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        x = memory = self.first(x)
        x, _ = jax.lax.scan(lambda x, _: (x + jnp.tanh(self.block(x)) * memory, None), x, length=2)
        return self.head(self.dropout(x)) * self.scale[...]


class Weighted(LossTask):
    def __init__(self, setup, noise=0.1):
        super().__init__(setup)
        self.noise = noise

    def loss(self, model, batch, rng, index):
        noise = jax.random.normal(rng, batch["inputs"].shape) * (1 + index[:, None] % 3)
        logits = model(batch["inputs"] + self.noise * noise).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        weights = batch["mask"] * batch["weights"]
        return {
            "loss": Loss.of(losses, weights),
            "accuracy": Accuracy.of(logits.argmax(-1) == batch["label"], weights),
        }


class Mistaken(Weighted):
    def __init__(self, setup, mistake):
        self.mistake = mistake
        super().__init__(setup)

    def make_model(self, rngs):
        model = super().make_model(rngs)
        model.seen = nnx.Variable(jnp.zeros(()))
        return model

    def loss(self, model, batch, rng, index):
        if self.mistake == "buffer":
            model.seen[...] += 1
        return super().loss(model, batch, rng, index)

    def train_step(self, state, batch, rng):
        if self.mistake == "reads":
            batch = batch | {"inputs": batch["inputs"][::-1]}
        return super().train_step(state, batch, rng)


class Faulty(Weighted):
    """Once, a low bit of one rank's gradient flips. The marker stands for the faulty device."""

    def __init__(self, setup, marker, at, rank):
        super().__init__(setup)
        self.marker, self.at, self.rank = marker, at, rank

    def loss(self, model, batch, rng, index, step):
        def flip(grad, step):
            grad = np.array(grad)
            is_due = (step, int(os.environ["RANK"])) == (self.at, self.rank)
            if is_due and not os.path.exists(self.marker):
                open(self.marker, "w").close()
                grad.view(np.int32).flat[np.abs(grad).argmax()] ^= 1 << 3
            return grad

        @jax.custom_vjp
        def passing(x, step):
            return x

        passing.defvjp(
            lambda x, step: (x, step),
            lambda step, grad: (jax.pure_callback(flip, grad, grad, step), None),
        )
        return super().loss(lambda x: passing(model(x), step), batch, rng, index)
