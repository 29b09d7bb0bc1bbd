import math
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx

from starter.jax.mlp import MLP
from starter.shapes import image_shape


class Stage(nnx.Module):
    """A 3 x 3 convolution, 2 x 2 pooling and batch norm."""

    def __init__(self, inputs: int, outputs: int, batch_norm: bool, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, outputs, (3, 3), use_bias=not batch_norm, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs) if batch_norm else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.conv(x)
        rows, height, width, channels = y.shape
        # Pooling by reshape: the gradient of nnx.max_pool is several times slower on a CPU.
        y = y[:, : height // 2 * 2, : width // 2 * 2]
        y = y.reshape(rows, height // 2, 2, width // 2, 2, channels).max((2, 4))
        return nnx.relu(self.norm(y).astype(x.dtype) if self.norm else y)


class CNN(nnx.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        channels: list[int],
        hidden: list[int],
        batch_norm: bool,
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.shape, self.channels_first = image_shape(input_shape, len(channels))
        height, width, colours = self.shape
        depths = [colours, *channels]
        self.stages = nnx.List(Stage(a, b, batch_norm, rngs) for a, b in pairwise(depths))
        features = math.prod([height >> len(channels), width >> len(channels), depths[-1]])
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.mlp = MLP((features,), num_classes, hidden, dropout, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, 1, 3) if self.channels_first else x.reshape(-1, *self.shape)
        for stage in self.stages:
            x = stage(x)
        return self.mlp(self.dropout(x))
