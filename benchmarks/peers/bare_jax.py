"""One jitted step with donation, and one host read for each logged row."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from safetensors.numpy import load_file

from starter.jax.mlp import MLP
from starter.jax.transformer import Transformer
from benchmarks.marks import mark
from benchmarks.workloads import LR, WEIGHT_DECAY, WORKLOADS, load


def take(inputs: Any, labels: Any, rows: Any) -> tuple[Any, Any]:
    return inputs[rows], labels[rows]


def build(name: str) -> tuple[list[str], optax.GradientTransformation, Any]:
    """Returns the names of the parameters, the optimizer and the jitted step."""
    work = WORKLOADS[name]
    make = partial({"mlp": MLP, "transformer": Transformer}[name], **work.model_arguments)
    graph, state, rest = nnx.split(nnx.jit(lambda: make(rngs=nnx.Rngs(0)))(), nnx.Param, ...)
    # A plain list of arrays is quicker to pass to jit than NNX's own state.
    tree = jax.tree.structure(state)
    optimizer = optax.adamw(LR, weight_decay=WEIGHT_DECAY)

    def loss(params: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
        model = nnx.merge(graph, tree.unflatten(params), rest, copy=True)
        logits = model(x / 255 if name == "mlp" else x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @partial(jax.jit, donate_argnums=(0, 1, 2))
    def update(params: Any, moments: Any, total: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, total + value

    return [".".join(map(str, path)) for path, _ in nnx.to_flat_state(state)], optimizer, update


def main(name: str, data: str, weights: str, send: Callable[..., Any] = take) -> None:
    work, (inputs, labels, order) = WORKLOADS[name], load(data)
    saved, (names, optimizer, update) = load_file(weights), build(name)
    params = [jax.device_put(saved[key]) for key in names]
    moments, total = jax.jit(optimizer.init)(params), jnp.zeros(())
    for step, rows in enumerate(itertools.cycle(order), 1):
        params, moments, total = update(params, moments, total, *send(inputs, labels, rows))
        if step % work.log_every == 0:
            mark("train", step=step, loss=float(total) / work.log_every)
            total = jnp.zeros(())


if __name__ == "__main__":
    main(*sys.argv[1:])
