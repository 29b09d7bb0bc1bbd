"""Where the state, the batch and the stats lie on the mesh of all devices of all ranks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainkeel.cluster.placement import AXES, mesh_shape
from trainkeel.config.schema import Cluster
from trainkeel.data.source import Batch
from trainkeel.stats import Stat, Stats
from trainkeel.task import State

log = logging.getLogger(__name__)


_in_step: ContextVar["Shardings | None"] = ContextVar("shardings", default=None)


def step_shardings() -> "Shardings | None":
    """Returns the shardings of the step that is being traced."""
    return _in_step.get()


def sharded_step() -> "Shardings | None":
    """As `step_shardings`, but None if every device holds the whole state."""
    return on if (on := _in_step.get()) and on.shard_size > 1 else None


@contextmanager
def on_one_device() -> Iterator[None]:
    """For the body of a `shard_map`, whose arrays are one device's own."""
    token = _in_step.set(None)
    try:
        yield
    finally:
        _in_step.reset(token)


class Shardings:
    def __init__(self, devices: list[jax.Device], cluster: Cluster, on_one_machine: int) -> None:
        shape = mesh_shape(cluster.sharding, cluster.shard_size, len(devices), on_one_machine)
        self.mesh, self.shard_size = Mesh(np.array(devices).reshape(shape), AXES), shape[1]
        self.platform = devices[0].platform
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_row = NamedSharding(self.mesh, PartitionSpec(AXES))

    def of(self, shape: tuple[int, ...]) -> NamedSharding:
        """Returns a state array's sharding. JAX shards only evenly, so some are replicated."""
        axes = [a for a, n in enumerate(shape) if n % self.shard_size == 0]
        if self.shard_size == 1 or not axes:
            return self.replicated
        # Gathering rows needs no transpose. With more axes, the first may number stacked layers.
        before = [None] * (axes[0] if len(shape) <= 2 else max(axes, key=shape.__getitem__))
        return NamedSharding(self.mesh, PartitionSpec(*before, "shard"))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        token = _in_step.set(self)
        try:
            yield
        finally:
            _in_step.reset(token)

    def place_state(self, state: State) -> State:
        def place(leaf: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(leaf, self.of(leaf.shape))

        return jax.tree.map(place, strongly_typed(state))

    def place_rows(self, batch: Batch) -> Batch:
        def place(array: jax.Array) -> jax.Array:
            has_rows = array.shape[:1] == batch["mask"].shape
            return jax.lax.with_sharding_constraint(array, self.by_row) if has_rows else array

        return jax.tree.map(place, batch)

    def place_stats(self, stats: Stats) -> Stats:
        """Replicates them, so that each rank reads its own copy. Summaries stay where they are."""

        def place(value: Any) -> Any:
            if not isinstance(value, Stat):
                return value
            arrays = jax.tree.map(jnp.asarray, value)
            return jax.lax.with_sharding_constraint(arrays, self.replicated)

        return jax.tree.map(place, stats, is_leaf=lambda value: isinstance(value, Stat))

    def warn_if_little_is_sharded(self, state: State) -> None:
        if self.shard_size == 1:
            return
        leaves = jax.tree.leaves(state)
        whole = sum(a.size for a in leaves if a.is_fully_replicated) / sum(a.size for a in leaves)
        if whole > 0.1:
            log.warning(
                f"{whole:.0%} of the state has no axis that divides by {self.shard_size} devices, "
                "and stays whole on each. Choose widths that do."
            )


def strongly_typed(state: State) -> State:
    """A weak type, such as a Python number's, would make the next step compile again."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
