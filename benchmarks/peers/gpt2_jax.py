"""GPT-2 in plain JAX, tuned for a GPU: one jit with donation, bf16 and cuDNN's attention."""

import itertools
import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from safetensors.numpy import load_file

from starter.jax.attention import causal_attention
from starter.jax.cross_entropy import cross_entropy
from benchmarks.marks import mark
from benchmarks.workloads import LR, WEIGHT_DECAY, WORKLOADS, load

Params = dict[str, jax.Array]


def logits(params: Params, tokens: jax.Array, depth: int, heads: int) -> jax.Array:
    half = {name: array.astype(jnp.bfloat16) for name, array in params.items()}

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ half[f"{name}.kernel"] + half[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        wide = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5)
        return (wide * params[f"{name}.scale"] + params[f"{name}.bias"]).astype(x.dtype)

    # From the float32 table, since the gradient is a scatter, which is very slow in bf16.
    x = (params["tokens.embedding"][tokens] + params["positions.embedding"]).astype(jnp.bfloat16)
    for block in (f"blocks.{number}" for number in range(depth)):
        qkv = linear(f"{block}.qkv", norm(f"{block}.attention_norm", x))
        mixed = causal_attention(*jnp.unstack(qkv.reshape(*tokens.shape, 3, heads, -1), axis=2))
        x += linear(f"{block}.project", mixed.reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"{block}.up", norm(f"{block}.mlp_norm", x)))
        x += linear(f"{block}.down", hidden)
    return norm("norm", x) @ half["tokens.embedding"].T


def build(name: str) -> tuple[optax.GradientTransformation, Any]:
    """Returns the optimizer and the jitted step."""
    work, adamw = WORKLOADS[name], optax.adamw(LR, weight_decay=WEIGHT_DECAY)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw)

    def loss(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        return cross_entropy(logits(params, x, work.model["depth"], work.model["heads"]), y).mean()

    @partial(jax.jit, donate_argnums=(0, 1, 2))
    def update(params: Params, moments: Any, total: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, total + value

    return optimizer, update


def main(name: str, data: str, weights: str) -> None:
    work, (inputs, targets, order) = WORKLOADS[name], load(data)
    params, (optimizer, update) = jax.device_put(load_file(weights)), build(name)
    moments, total = jax.jit(optimizer.init)(params), jnp.zeros(())
    for step, rows in enumerate(itertools.cycle(order), 1):
        params, moments, total = update(params, moments, total, inputs[rows], targets[rows])
        if step % work.log_every == 0:
            mean = float(total) / work.log_every
            memory = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
            mark("train", step=step, loss=mean, memory=memory)
            total = jnp.zeros(())


if __name__ == "__main__":
    main(*sys.argv[1:])
