"""Several steps of a small model in one dispatch, which costs about as much as such a step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainkeel.data.source import Batch
from trainkeel.stats import Stats
from trainkeel.task import State

LARGEST_STATE_BYTES = 16 * 2**20
LARGEST_CHUNK_BYTES = 4 * 2**20

Step = Callable[[State, Batch, Any, Any], tuple[State, Stats]]


def gains_from_chunks(state: State) -> bool:
    """A kernel of three or more axes means a convolution, which a CPU runs far slower in a loop."""
    leaves = jax.tree.leaves(state)
    small = sum(leaf.nbytes for leaf in leaves) <= LARGEST_STATE_BYTES
    return small and all(leaf.ndim <= 2 for leaf in leaves)


class Chunks:
    """Holds steps back until there are enough, or `flush` is called.

    The number of steps is an argument of one compiled loop, so a step gives the same bits wherever
    a chunk is cut.
    """

    def __init__(self, step: Step, most: int, check: Callable[[Batch], None]) -> None:
        """`check` sees the held batches together, which costs less than one at a time."""
        self._step, self._most, self._check = step, most, check
        self._run = jax.jit(self._loop, donate_argnums=0)
        self._rows: list[np.ndarray] = []  # the arrays of the held batches, stacked
        self._structure: Any = None  # how they are nested
        self._first: tuple[Any, ...] = ()  # the other arguments of the first of those steps
        self._held: list[Stats] = []
        self._sent: list[tuple[list[Stats], Stats]] = []  # with their stats, stacked
        self._compiled = False

    def add(
        self, state: State, batch: Batch, seed_and_step: np.ndarray, lr_scale: jax.Array
    ) -> tuple[State, Stats]:
        """The state may lag behind, and the stats are an empty dict that `flush` fills."""
        arrays, structure = jax.tree.flatten(batch)
        if self._held and not (structure == self._structure and self._fits(arrays)):
            state = self._dispatch(state)
        if not self._held:
            fitting = LARGEST_CHUNK_BYTES // sum(array.nbytes for array in arrays)
            room = max(1, min(self._most, fitting))
            self._rows = [np.empty((room, *array.shape), array.dtype) for array in arrays]
            self._structure, self._first = structure, (seed_and_step, lr_scale)
        for rows, array in zip(self._rows, arrays, strict=True):
            rows[len(self._held)] = array
        stats: Stats = {}
        self._held.append(stats)
        if len(self._held) == len(self._rows[0]) or not self._compiled:
            state = self._dispatch(state)
        return state, stats

    def flush(self, state: State) -> State:
        state = self._dispatch(state) if self._held else state
        for steps, stacked in self._sent:
            leaves, structure = jax.tree.flatten(stacked)
            columns = [np.asarray(leaf) for leaf in leaves]
            for index, stats in enumerate(steps):
                stats.update(structure.unflatten([column[index] for column in columns]))
        self._sent.clear()
        return state

    def _fits(self, arrays: list[np.ndarray]) -> bool:
        pairs = zip(self._rows, arrays, strict=True)
        return all(rows.shape[1:] == a.shape and rows.dtype == a.dtype for rows, a in pairs)

    def _dispatch(self, state: State) -> State:
        nest, count = self._structure.unflatten, len(self._held)
        self._check(nest(rows[:count] for rows in self._rows))
        state, stacked = self._run(state, nest(self._rows), count, *self._first)
        if self._sent:  # bounds the work in flight, and keeps the device fed
            jax.block_until_ready(self._sent[-1][1])
        self._sent.append((self._held, stacked))
        self._held, self._compiled = [], True
        return state

    def _loop(
        self, state: State, rows: Batch, count: int, seed_and_step: jax.Array, lr_scale: jax.Array
    ) -> tuple[State, Stats]:
        @jax.jit  # so that it is traced once, for its shapes and for the loop
        def step(state: State, index: jax.Array) -> tuple[State, Stats]:
            batch = jax.tree.map(lambda array: array[index], rows)
            return self._step(state, batch, seed_and_step.at[1].add(index), lr_scale)

        def body(index: jax.Array, carry: tuple[State, Stats]) -> tuple[State, Stats]:
            state, stats = step(carry[0], index)
            return state, jax.tree.map(lambda all, one: all.at[index].set(one), carry[1], stats)

        first = jnp.uint32(0)
        shapes = step.eval_shape(state, first)[1]
        blank = jax.tree.map(lambda s: jnp.zeros((len(rows["mask"]), *s.shape), s.dtype), shapes)
        return jax.lax.fori_loop(first, jnp.uint32(count), body, (state, blank))
