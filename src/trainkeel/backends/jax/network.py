"""An NNX model as a pure function of its arrays, which is what jit, Optax and Orbax want."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

Weights = dict[str, jax.Array]  # parameters and buffers, such as "layers.0.kernel"


class Network:
    def __init__(self, make: Callable[..., nnx.Module]) -> None:
        """`make(rngs=...)` builds the model, as `setup.model` does."""
        self._make = make
        self._graph, state = nnx.split(nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))
        self._variables = dict(nnx.to_flat_state(state))
        self.trainable = {_name(p) for p, v in self._variables.items() if isinstance(v, nnx.Param)}

    def init(self, rng: jax.Array) -> Weights:
        return self.weights(self._make(rngs=nnx.Rngs(rng)))

    def bind(self, weights: Weights, rng: jax.Array | None = None) -> Any:
        """The model: in training mode with a key for its dropout, or else in evaluation mode."""
        key, flat = jax.random.key(0) if rng is None else rng, {}
        for number, (path, variable) in enumerate(self._variables.items()):
            # Random streams start afresh from each step's key, so they need no checkpoint.
            if isinstance(variable, nnx.RngKey):
                flat[path] = jax.random.split(jax.random.fold_in(key, number), variable.shape)
            elif isinstance(variable, nnx.RngCount):
                flat[path] = jnp.zeros(variable.shape, variable.dtype)
            else:
                flat[path] = weights[_name(path)]
        model = nnx.merge(self._graph, nnx.from_flat_state(flat))
        model.eval() if rng is None else model.train()
        return model

    def weights(self, model: nnx.Module) -> Weights:
        kept = nnx.state(model, nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate)))
        return {_name(path): jax.tree.leaves(v)[0] for path, v in nnx.to_flat_state(kept)}

    def split(self, weights: Weights) -> tuple[Weights, Weights]:
        """The parameters, and the buffers."""
        params = {name: array for name, array in weights.items() if name in self.trainable}
        return params, {name: array for name, array in weights.items() if name not in params}


def _name(path: tuple) -> str:
    return ".".join(map(str, path))
