"""Changes to a step's own copy of the model: bf16, remat, FSDP, and the probes of a replay.

A layer gets a subclass of the same name, since a wrapper would get into its weights' names. Under
FSDP, XLA left to choose keeps the parameters in shards and gathers the whole batch's activations,
so a parameter is gathered where it is used, and again for the backward pass.
"""

import copy
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainkeel.backends.blocks import find_blocks
from trainkeel.backends.jax.arrays import all_finite
from trainkeel.backends.jax.shardings import Shardings
from trainkeel.base.probe import Probe
from trainkeel.base.tree import KeyPath, dotted


def change_class(layer: Any, subclass_of: Callable[[Any], type]) -> None:
    object.__setattr__(layer, "__class__", subclass_of(type(layer)))


def wrap_calls(layer: Any, around: Callable[..., Any]) -> None:
    """Each call becomes `around(its own __call__, layer, *args, **keys)`."""
    change_class(layer, lambda kind: _wrapped(kind, around))


@cache
def _wrapped(kind: Any, around: Callable[..., Any]) -> type:
    @wraps(kind.__call__)  # nnx.Sequential reads the signature
    def call(*args: Any, **keys: Any) -> Any:
        return around(kind.__call__, *args, **keys)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


# As under torch's autocast, float64 and complex arrays keep their types.
NARROWED = jnp.float32, jnp.float16
PRODUCTS = nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose, nnx.LoRA


def compute_in_bf16(model: nnx.Module, wide_tables: bool) -> None:
    """Casting the parameters isn't enough. A Flax layer computes in the widest type that it gets,
    so one float32 array, such as a table of positions, would widen every layer after it.

    With `wide_tables`, an embedding is cast where it is read. Its lookup's gradient then stays in
    float32, and XLA can add it to a tied head's before one all-reduce of both.
    """
    nodes = [node for _, node in nnx.iter_graph(model)]
    tables = [getattr(node, "embedding", None) for node in nodes if isinstance(node, nnx.Embed)]
    for node in nodes:
        if wide_tables and type(node) is nnx.Param and any(node is table for table in tables):
            change_class(node, lambda _: _WideTable)
        elif isinstance(node, nnx.Param):
            node.set_raw_value(jax.tree.map(_narrowed, node.get_raw_value()))
        elif isinstance(node, PRODUCTS) and node.dtype is None:
            node.promote_dtype = partial(_promote_then_narrow, node.promote_dtype)
        elif isinstance(node, nnx.Embed) and node.dtype in (*NARROWED, jnp.bfloat16):
            node.dtype = jnp.bfloat16  # it took its table's type when it was built
            change_class(node, _with_wide_lookup)


def _narrowed(array: Any) -> Any:
    is_wide = isinstance(array, jax.Array) and array.dtype in NARROWED
    return array.astype(jnp.bfloat16) if is_wide else array


def _promote_then_narrow(promote: Any, arrays: tuple[Any, ...], **keys: Any) -> tuple[Any, ...]:
    return tuple(map(_narrowed, promote(arrays, **keys)))


class _WideTable(nnx.Param):
    def get_value(self, **keys: Any) -> Any:
        return _narrowed(super().get_value(**keys))


class _WideLookup(nnx.Embed):
    """Gathers in float32. The gradient is a scatter, which in bf16 is slow and inexact."""

    def __call__(self, *args: Any, **keys: Any) -> jax.Array:
        wide = copy.copy(self)
        wide.dtype = jnp.float32
        if isinstance(self.embedding, _WideTable):
            wide.embedding = nnx.Param(nnx.Param.get_value(self.embedding))
        return nnx.Embed.__call__(wide, *args, **keys).astype(self.dtype)


@cache
def _with_wide_lookup(kind: type) -> type:
    """A subclass keeps its own methods, and reaches this lookup through `super()`."""
    bases = (_WideLookup,) if kind is nnx.Embed else (kind, _WideLookup)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def rematerialise_blocks(model: nnx.Module, warn: Callable[[str], None]) -> None:
    modules = dict(nnx.iter_modules(model))
    layers = {path: module for path, module in modules.items() if path and _has_weights(module)}
    # A plain list or dict isn't a module.
    in_lists = [p for p in layers if isinstance(modules.get(p[:-1]), nnx.List | nnx.Dict | None)]
    for block in find_blocks(layers, in_lists, "flax.", warn):
        wrap_calls(block, _rematerialised)


def _has_weights(layer: nnx.Module) -> bool:
    return callable(layer) and any(isinstance(v, nnx.Param) for v in _variables(layer).values())


def _variables(node: Any) -> dict[Any, nnx.Variable]:
    return {path: part for path, part in nnx.iter_graph(node) if isinstance(part, nnx.Variable)}


def _rematerialised(call: Callable[..., Any], /, *args: Any, **keys: Any) -> Any:
    # Arguments that the block may change are traced. The others, flags too, stay as they are.
    given: dict[Any, Any] = dict([*enumerate(args), *keys.items()])
    names = [name for name, arg in given.items() if isinstance(arg, nnx.Pytree | nnx.Variable)]
    nodes = [given[name] for name in names]
    unchanged: list[KeyPath] = []

    def run(nodes: list[Any]) -> Any:
        inner = given | dict(zip(names, nodes, strict=True))
        before = [(path, v, v.get_raw_value()) for path, v in _variables(nodes).items()]
        output = call(*[inner[n] for n in range(len(args))], **{k: inner[k] for k in keys})
        unchanged.extend(path for path, v, value in before if v.get_raw_value() is value)
        return output

    before = {path: (v, v.get_raw_value()) for path, v in _variables(nodes).items()}
    output = nnx.remat(run)(nodes)
    # NNX writes every variable back, and the step would then store each parameter anew.
    for variable, value in map(before.__getitem__, unchanged):
        variable.set_raw_value(value)
    return output


def gather_on_use(model: nnx.Module, on: Shardings, again: bool) -> None:
    """With `again`, Flax's layers don't keep their gathered weights for the backward pass.

    With nothing to gather, the constraint still keeps XLA from scattering an embedding's gradient
    into the microbatches' sum, which would hold its all-reduce inside their loop.
    """
    whole, late = partial(_gathered, on.replicated), partial(_gathering_late, on)
    for _, node in list(nnx.iter_graph(model)):
        if isinstance(node, nnx.Param):
            # This follows any cast, so that both the weights and their gradients travel in bf16.
            node.set_raw_value(on.place_state(node.get_raw_value()))
            own = node.get_metadata().get("on_get_value", ())
            node.set_metadata(on_get_value=(whole, *(own if isinstance(own, tuple) else [own])))
        elif on.shard_size > 1 and type(node) in set(PRODUCTS) - {nnx.LoRA}:  # it calls others
            if again:
                wrap_calls(node, _gathering_again)
            if on.platform != "cpu":  # whose scheduler is told to save memory
                wrap_calls(node, late)


def cut_into_shards(grads: dict[str, jax.Array], on: Shardings) -> dict[str, jax.Array]:
    """Without the barrier, XLA may keep each gradient whole until the optimizer reads its shard."""
    return jax.tree.map(jax.lax.optimization_barrier, on.place_state(grads))


def _gathered(replicated: jax.NamedSharding, _: nnx.Param, value: Any) -> Any:
    return jax.lax.with_sharding_constraint(value, replicated)


def _gathering_again(call: Callable[..., Any], /, *args: Any, **keys: Any) -> Any:
    # The gradient needs only the product's operands, so no product is repeated.
    return jax.checkpoint(lambda: call(*args, **keys))()


def _gathering_late(on: Shardings, call: Any, layer: Any, /, *args: Any, **keys: Any) -> Any:
    """Makes the gather wait for the layer's input, or XLA gathers the whole model at the start."""
    graph, shards = nnx.split(layer)
    shards, inputs = _barrier((shards, args[:1]))
    return call(nnx.merge(graph, on.place_state(shards)), *inputs, *args[1:], **keys)


@jax.custom_jvp
def _barrier(arrays: Any) -> Any:
    """Has no barrier in its gradient, where one would keep the reduce-scatters from overlapping."""
    return jax.lax.optimization_barrier(arrays)


_barrier.defjvp(lambda primals, tangents: (_barrier(*primals), *tangents))


def watch_layers(model: nnx.Module, probe: Probe) -> None:
    """Reports whether each layer's output is finite. NNX has no forward hooks."""

    def watched(name: str, call: Callable[..., Any], /, *args: Any, **keys: Any) -> Any:
        output = call(*args, **keys)
        probe.note_output(name, True)  # the trace has the order, which the callbacks needn't keep
        jax.debug.callback(partial(probe.note_output, name), all_finite(output))
        return output

    for path, layer in list(nnx.iter_modules(model)):
        if callable(layer):
            wrap_calls(layer, partial(watched, dotted(path) or "the model"))


def report_gradients(grads: dict[str, jax.Array], probe: Probe) -> None:
    norms = {k: jnp.linalg.norm(jnp.abs(g).astype(jnp.float32).ravel()) for k, g in grads.items()}
    jax.debug.callback(lambda found: probe.gradients.update(jax.tree.map(float, found)), norms)
