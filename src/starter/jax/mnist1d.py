"""The small networks for signals that Greydanus and Kobak compare on MNIST-1D."""

import math

import jax
import jax.numpy as jnp
from flax import nnx


class ResidualMLP(nnx.Module):
    """Two hidden layers, with a skip connection around the second."""

    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, width: int, rngs: nnx.Rngs
    ) -> None:
        self.first = nnx.Linear(math.prod(input_shape), width, rngs=rngs)
        self.second = nnx.Linear(width, width, rngs=rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.first(x.reshape(len(x), -1)))
        return self.head(x + nnx.relu(self.second(x)))


class CNN(nnx.Module):
    """Convolutions that each halve the length, and a linear layer over all positions."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        channels: int,
        kernels: list[int],
        rngs: nnx.Rngs,
    ) -> None:
        self.convs = nnx.List()
        length, depth = math.prod(input_shape), 1
        for kernel in kernels:
            self.convs.append(nnx.Conv(depth, channels, kernel, strides=2, padding=1, rngs=rngs))
            length, depth = (length + 2 - kernel) // 2 + 1, channels
        self.head = nnx.Linear(length * depth, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1, 1)
        for conv in self.convs:
            x = nnx.relu(conv(x))
        return self.head(x.reshape(len(x), -1))


class GRU(nnx.Module):
    """A GRU in each direction, and a linear layer over their states at all positions."""

    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, width: int, rngs: nnx.Rngs
    ) -> None:
        self.width = width
        self.forward = nnx.GRUCell(1, width, rngs=rngs)
        self.backward = nnx.GRUCell(1, width, rngs=rngs)
        self.head = nnx.Linear(math.prod(input_shape) * 2 * width, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        signal = x.reshape(len(x), -1).T[..., None]  # a scan goes along the first axis
        start = jnp.zeros((len(x), self.width))
        _, ahead = jax.lax.scan(lambda h, x: self.forward(h, x), start, signal)
        _, behind = jax.lax.scan(lambda h, x: self.backward(h, x), start, signal, reverse=True)
        states = jnp.concatenate([ahead, behind], -1)
        return self.head(states.swapaxes(0, 1).reshape(len(x), -1))
