"""Lets an examined step report its layers' outputs and its gradients, from inside any transform."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainkeel.backends.jax.arrays import all_finite
from trainkeel.base import probe
from trainkeel.base.probe import Probe
from trainkeel.base.tree import dotted


def watch_layers(model: nnx.Module, seen: Probe) -> None:
    """NNX has no forward hooks. The model is this step's own copy, so its classes may change."""
    for path, layer in list(nnx.iter_modules(model)):
        if callable(layer):
            object.__setattr__(layer, "__class__", _watched(type(layer), dotted(path), seen))


def report_gradients(grads: dict[str, jax.Array], seen: Probe) -> None:
    norms = {
        name: jnp.linalg.norm(jnp.abs(g).astype(jnp.float32).ravel()) for name, g in grads.items()
    }
    jax.debug.callback(lambda got: seen.gradients.update(jax.tree.map(float, got)), norms)


def probed(step: Callable[..., Any], seen: Probe, compiled: bool, *arguments: Any) -> None:
    def anew(*given: Any) -> Any:  # JAX would reuse its trace of `step` itself
        return step(*jax.tree.map(lambda array: array, given))

    probe.active = seen
    try:
        jax.block_until_ready((jax.jit(anew) if compiled else anew)(*arguments))
        jax.effects_barrier()
    finally:
        probe.active = None


def _watched(kind: Any, name: str, seen: Probe) -> type:
    note = partial(seen.note_output, name or "the model")

    def call(self: Any, *args: Any, **keys: Any) -> Any:
        output = kind.__call__(self, *args, **keys)
        note(True)  # the trace has the order, which the callbacks needn't keep
        jax.debug.callback(note, all_finite(output))
        return output

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})
