"""From a loss function to an update: microbatches, precision, clipping and the optimizer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from trainkeel.backends.jax.network import Network, Weights
from trainkeel.data.source import Batch
from trainkeel.stats import Stats
from trainkeel.task import Setup, State

LossFunction = Callable[[Any, Batch], Stats]  # its "loss" is a Loss, with a total and a weight


def compute_dtype(setup: Setup) -> Any:
    return jnp.bfloat16 if setup.precision == "bf16" else jnp.float32


class Descent:
    def __init__(
        self, network: Network, setup: Setup, optimizer: optax.GradientTransformation | None = None
    ) -> None:
        self.network, self.setup = network, setup
        self.optimizer = optimizer or setup.optimizer(schedule=lambda n: setup.schedule(n, jnp))

    def init(self, weights: Weights) -> optax.OptState:
        return self.optimizer.init(self.network.split(weights)[0])

    def bind(self, weights: Weights, rng: jax.Array | None = None) -> Any:
        """As `Network.bind`, with the parameters in the precision that steps compute in."""
        params, buffers = self.network.split(weights)
        params = {name: array.astype(compute_dtype(self.setup)) for name, array in params.items()}
        return self.network.bind(params | buffers, rng)

    def step(
        self, loss: LossFunction, weights: Weights, opt_state: Any, batch: Batch, rng: jax.Array
    ) -> tuple[Weights, optax.OptState, Stats]:
        params, buffers = self.network.split(weights)
        grads, buffers, stats = self._gradients(loss, params, buffers, batch, rng)
        if self.setup.clip_norm:
            grads, _ = optax.clip_by_global_norm(self.setup.clip_norm).update(grads, ())
        updates, opt_state = self.optimizer.update(grads, opt_state, params)
        scale = self.setup.lr_scale()
        updates = jax.tree.map(lambda update: (update * scale).astype(update.dtype), updates)
        return optax.apply_updates(params, updates) | buffers, opt_state, stats

    def _gradients(
        self, loss: LossFunction, params: Weights, buffers: Weights, batch: Batch, rng: jax.Array
    ) -> tuple[Weights, Weights, Stats]:
        count = self.setup.microbatches

        def objective(params: Weights, buffers: Weights, batch: Batch, rng: jax.Array) -> Any:
            model = self.bind(params | buffers, rng)
            stats = loss(model, batch)
            after = self.network.weights(model)
            buffers = {name: after[name].astype(old.dtype) for name, old in buffers.items()}
            scale = _reciprocal(stats["loss"].weight) if count == 1 else 1.0
            return stats["loss"].total * scale, (buffers, stats)

        gradient = jax.grad(objective, has_aux=True)
        if count == 1:
            grads, (buffers, stats) = gradient(params, buffers, batch, rng)
            return grads, buffers, stats

        def accumulate(carry: tuple, part: tuple) -> tuple[tuple, Stats]:
            grads, (buffers, stats) = gradient(params, carry[1], *part)
            return (jax.tree.map(jnp.add, carry[0], grads), buffers), stats

        # A microbatch takes every count-th row, so that each device keeps its own rows.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        start = jax.tree.map(jnp.zeros_like, params), buffers
        (grads, buffers), stacked = jax.lax.scan(
            accumulate, start, (parts, jax.random.split(rng, count))
        )
        # Divided once, by the whole weight: a mean of means is wrong when the masks differ.
        scale = _reciprocal(stacked["loss"].weight.sum())
        stats = {name: _unstack(stat, count) for name, stat in stacked.items()}
        return jax.tree.map(lambda g: g * scale, grads), buffers, stats


class LossTask:
    """The usual task: one model, one optimizer. A subclass writes `loss`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.network = Network(setup.model)
        self.descent = Descent(self.network, setup)

    def loss(self, model: Any, batch: Batch) -> Stats:
        raise NotImplementedError

    def metrics(self, model: Any, batch: Batch) -> Stats:
        """What an evaluation measures."""
        return self.loss(model, batch)

    def init(self, rng: jax.Array) -> State:
        weights = self.network.init(rng)
        return {"model": weights, "optimizer": self.descent.init(weights)}

    def train_step(self, state: State, batch: Batch, rng: jax.Array) -> tuple[State, Stats]:
        weights, opt_state, stats = self.descent.step(
            self.loss, state["model"], state["optimizer"], batch, rng
        )
        return state | {"model": weights, "optimizer": opt_state}, stats

    def eval_step(self, model: Weights, batch: Batch) -> Stats:
        return self.metrics(self.descent.bind(model), batch)


def _reciprocal(weight: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(1 / jnp.where(weight == 0, 1, weight))


def _unstack(stat: Any, count: int) -> list[Any]:
    leaves, structure = jax.tree.flatten(stat)
    return [structure.unflatten([leaf[i] for leaf in leaves]) for i in range(count)]
