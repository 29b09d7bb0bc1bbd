import math
from itertools import pairwise

import jax
from flax import nnx


class MLP(nnx.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        hidden: list[int],
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        widths = [math.prod(input_shape), *hidden]
        self.layers = nnx.List(nnx.Linear(a, b, rngs=rngs) for a, b in pairwise(widths))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for layer in self.layers:
            x = self.dropout(nnx.relu(layer(x)))
        return self.head(x)
