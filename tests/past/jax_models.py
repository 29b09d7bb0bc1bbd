"""A negative input spoils the output of `log`, and a zero only the gradient of `gate`."""

import jax.numpy as jnp
from flax import nnx


class Log(nnx.Module):
    def __call__(self, x):
        return jnp.log(x + 1)


class Gate(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(6))

    def __call__(self, x):
        return jnp.sqrt(jnp.abs(x * self.scale))


class Net(nnx.Module):
    def __init__(self, hidden, dropout, rngs):
        self.log, self.gate, self.norm = Log(), Gate(), nnx.BatchNorm(6, rngs=rngs)
        self.head = nnx.Linear(6, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(self.gate(self.log(x))))
