"""An NNX model as a pure function of its arrays, which is what jit, Optax and Orbax want."""

import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainkeel.backends.jax.arrays import as_numbers, by_name, from_numbers, is_inexact, path_name
from trainkeel.backends.jax.transforms import watch_layers
from trainkeel.base import probe
from trainkeel.base.errors import listed
from trainkeel.base.tree import KeyPath, dotted
from trainkeel.task import current_step

log = logging.getLogger(__name__)

Weights = dict[str, jax.Array]  # parameters and buffers, such as "layers.0.kernel"

MODES = ("deterministic", "use_running_average")  # what NNX's train() and eval() set


class Network:
    def __init__(self, make: Callable[..., nnx.Module]) -> None:
        """`make(rngs=...)` builds the model, as `setup.model` does."""
        self._make = make
        self._keys_read: set[int] = set()

    @cached_property
    def trainable(self) -> set[str]:
        return self._structure.trainable

    @cached_property
    def batch_stats(self) -> set[str]:
        entries = self._structure.entries.values()
        return {
            name for kind, _, types in entries if issubclass(kind, nnx.BatchStat) for name in types
        }

    def init(self, rng: jax.Array) -> Weights:
        model = self._make(rngs=nnx.Rngs(rng))
        self._structure = _Structure(model)  # this very model, since a second could differ
        if kept := {dotted(path) for path, _ in self._structure.in_eval_mode}:
            log.info(
                "These layers were built in evaluation mode, and train in it: "
                f"{listed(sorted(kept))}. To change that, call train() where the model is built."
            )
        return self.weights(model)

    def bind(self, weights: Weights, rng: jax.Array | None = None) -> Any:
        """Returns the model, in training mode if it gets a key, and else in evaluation mode."""
        if rng is None:
            info = current_step.get()
            model = self._structure.fill(
                weights, info.rng if info and not info.training else jax.random.key(0)
            )
            model.eval()
            return model
        model = self._structure.fill(weights, rng)
        model.train()
        if probe.active and probe.active.layers:
            watch_layers(model, probe.active)
        if self._structure.in_eval_mode:
            layers = dict(nnx.iter_modules(model))
            for path, mode in self._structure.in_eval_mode:
                setattr(layers[path], mode, True)
        return model

    def weights(self, model: nnx.Module) -> Weights:
        streams = _streams(model)
        return by_name(
            (name, as_numbers(array))
            for path, entry in nnx.to_flat_state(nnx.state(model))
            if path[:-1] not in streams and not isinstance(entry, nnx.Intermediate)
            for name, array in _arrays(path, entry)
        )

    def fits(self, weights: Any) -> bool:
        """Whether these have the names of this model's arrays."""
        names = {name for *_, types in self._structure.entries.values() for name in types}
        return isinstance(weights, dict) and self.trainable <= weights.keys() <= names

    def watch_streams(self, model: nnx.Module) -> Callable[[], list[str]]:
        """Returns a function that names the streams whose key has been read without a draw."""
        nodes = dict(nnx.iter_graph(model)) if self._structure.own_streams else {}
        streams = {dotted(path): nodes[path] for path in self._structure.own_streams}
        counts = {name: stream.count.get_raw_value() for name, stream in streams.items()}
        self._keys_read.clear()
        for stream in streams.values():
            stream.key.set_metadata(on_get_value=self._note_key)
        return lambda: [
            name
            for name, stream in streams.items()
            if id(stream.key) in self._keys_read and stream.count.get_raw_value() is counts[name]
        ]

    def split(self, weights: Weights) -> tuple[Weights, Weights]:
        """Returns the parameters and the buffers."""
        params = {name: array for name, array in weights.items() if name in self.trainable}
        return params, {name: array for name, array in weights.items() if name not in params}

    def _note_key(self, variable: nnx.RngKey, key: jax.Array) -> jax.Array:
        self._keys_read.add(id(variable))
        return key

    @cached_property
    def _structure(self) -> "_Structure":
        """For a network that is used before its `init`, or with weights from elsewhere."""
        found = []
        jax.eval_shape(lambda: found.append(_Structure(self._make(rngs=nnx.Rngs(0)))))
        return found[0]


class _Structure:
    """A model's graph, and the shapes and dtypes of its arrays."""

    def __init__(self, model: nnx.Module) -> None:
        _mark_arrays_as_data(model)
        self.graph, state = nnx.split(model)
        self.streams, self.trainable = _streams(model), set()
        self.entries: dict[KeyPath, tuple[type, Any, dict[str, Any]]] = {}
        for path, entry in nnx.to_flat_state(state):
            arrays = by_name(_arrays(path, entry))
            types = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}
            self.entries[path] = type(entry), jax.tree.structure(entry), types
            if isinstance(entry, nnx.Param):  # an integer has no gradient
                self.trainable |= {k for k, a in arrays.items() if is_inexact(a)}
        layers = dict(nnx.iter_modules(model))
        stock = {path for path, layer in layers.items() if type(layer).__module__[:5] == "flax."}
        self.own_streams = [
            path for path in sorted(self.streams, key=str) if path[:-1] not in stock
        ]
        modes = {
            (path, mode): getattr(layer, mode) is True
            for path, layer in layers.items()
            for mode in MODES
            if hasattr(layer, mode)
        }
        # After eval() on the whole model, as a loader leaves it, no dropout would ever be used.
        has_dropout = any(
            isinstance(layer, nnx.Dropout) and layer.rate for layer in layers.values()
        )
        all_in_eval = has_dropout and all(modes.values())
        self.in_eval_mode = [key for key, is_set in modes.items() if is_set and not all_in_eval]

    def fill(self, weights: Weights, key: jax.Array) -> Any:
        flat = {}
        for number, (path, (kind, structure, types)) in enumerate(self.entries.items()):
            # Random streams start afresh from each step's key, so they need no checkpoint.
            if path[:-1] in self.streams and issubclass(kind, nnx.RngKey):
                fresh = jax.random.fold_in(key, number)
                leaves = [jax.random.split(fresh, like.shape) for like in types.values()]
            elif path[:-1] in self.streams or issubclass(kind, nnx.Intermediate):
                leaves = [jnp.zeros(like.shape, like.dtype) for like in types.values()]
            else:
                leaves = [from_numbers(weights[name], like) for name, like in types.items()]
            flat[path] = structure.unflatten(leaves)
        return nnx.merge(self.graph, nnx.from_flat_state(flat))


def _mark_arrays_as_data(model: nnx.Module) -> None:
    """NNX does this when an array is assigned to an attribute, but overlooks one under jit."""
    for _, node in list(nnx.iter_graph(model)):
        for name, value in list(vars(node).items()) if isinstance(node, nnx.Pytree) else ():
            if isinstance(value, jax.core.Tracer):
                setattr(node, name, nnx.data(value))


def _streams(model: nnx.Module) -> set[KeyPath]:
    return {path for path, node in nnx.iter_graph(model) if isinstance(node, nnx.RngStream)}


def _arrays(path: KeyPath, entry: Any) -> Iterator[tuple[str, jax.Array]]:
    """An entry of a model's state is a Variable, which may hold any tree, or a bare array."""
    value = entry.get_raw_value() if isinstance(entry, nnx.Variable) else entry
    for inner, leaf in jax.tree.leaves_with_path(value):
        name = dotted((*path, path_name(inner)) if inner else path)
        yield name, leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
