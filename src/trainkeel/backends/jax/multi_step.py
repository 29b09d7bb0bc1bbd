"""Several steps of a small model in one dispatch, from batches or from data on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainkeel.cluster.merging import Stacked
from trainkeel.data.feed import MOST_JOINED_STEPS
from trainkeel.data.source import Batch
from trainkeel.stats import Stats, Summary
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


# A GPU asks the host after each turn of a loop whose length isn't a constant. So most steps run in
# scans of this length, and only the rest in such a loop. Both have the same body.
SCAN_STEPS = 25


class Resident:
    def __init__(self, step: Step, arrays: Batch, mask: np.ndarray) -> None:
        self._held, self._gather = jax.device_put((arrays, mask)), jax.jit(_gather)
        self.compile(step)

    def compile(self, step: Step) -> None:
        self._step = step
        self._scan = jax.jit(partial(self._loop, count=SCAN_STEPS), donate_argnums=(0, 1))
        self._rest = jax.jit(partial(self._loop), donate_argnums=(0, 1))
        self._blank: Any = None

    def batch(self, rows: np.ndarray) -> Batch:
        return self._gather(self._held, rows)

    def steps(self, state: State, rows: np.ndarray, *first: Any) -> tuple[State, Stacked]:
        """`first` has the step function's other arguments, for the first of these steps."""
        count = len(rows)
        rows = np.pad(rows, [(0, MOST_JOINED_STEPS - count), (0, 0)])  # one shape, one program
        inputs = self._held, *jax.device_put((rows, *first))
        if self._blank is None:
            shapes = jax.eval_shape(partial(self._one), state, *inputs, np.uint32(0))[1]
            self._blank = jax.jit(partial(_blank, shapes), out_shardings=first[-1].sharding)
        stats, whole = self._blank(), count - count % SCAN_STEPS
        for start in np.arange(0, whole, SCAN_STEPS, dtype=np.uint32):
            state, stats = self._scan(state, stats, inputs, start)
        if whole < count:
            state, stats = self._rest(state, stats, inputs, np.uint32(whole), count - whole)
        return state, Stacked(stats, count)

    def _one(
        self, state: State, held: Any, rows: Any, seed_and_step: Any, lr_scale: Any, index: Any
    ) -> tuple[State, Stats]:
        batch = _gather(held, rows[index])
        return self._step(state, batch, seed_and_step.at[1].add(index), lr_scale)

    def _loop(
        self, state: State, stats: Stats, inputs: Any, start: jax.Array, count: Any
    ) -> tuple[State, Stats]:
        def body(turn: Any, carry: tuple[State, Stats]) -> tuple[State, Stats]:
            def put(column: Any, value: Any) -> Any:
                if isinstance(value, Summary):
                    return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), column, value)
                return column.at[index].set(value)

            index = start + jnp.uint32(turn)
            state, stats = self._one(carry[0], *inputs, index)  # type: ignore[call-arg]
            return state, jax.tree.map(put, carry[1], stats, is_leaf=_is_summary)

        return jax.lax.fori_loop(0, count, body, (state, stats))


def _gather(held: tuple[Batch, jax.Array], rows: jax.Array) -> Batch:
    """A negative row is padding, at the end of an epoch."""
    return jax.tree.map(lambda array: array[rows], held[0]) | {"mask": held[1] * (rows >= 0)}


def _blank(shapes: Stats) -> Stats:
    def zeros(leaf: Any) -> Any:
        if isinstance(leaf, Summary):
            return jax.tree.map(jnp.zeros_like, leaf)
        return jnp.zeros((MOST_JOINED_STEPS, *leaf.shape), leaf.dtype)

    return jax.tree.map(zeros, shapes, is_leaf=_is_summary)


def _is_summary(value: Any) -> bool:
    return isinstance(value, Summary)
