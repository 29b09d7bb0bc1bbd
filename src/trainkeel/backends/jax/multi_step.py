"""Several steps of a small model in one dispatch, from host batches or from data on the device."""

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
# A GPU asks the host after each turn of a loop whose length isn't a constant. So with the data on
# the device, most steps run in scans of this length, and only the remainder in such a loop.
SCAN_STEPS = 25

Step = Callable[[State, Batch, Any, Any], tuple[State, Stats]]
Dataset = tuple[Batch, jax.Array]  # the train set on the device, and the mask of a full batch


def gains_from_chunks(state: State) -> bool:
    """A kernel of three or more axes means a convolution, which a CPU runs far slower in a loop."""
    leaves = jax.tree.leaves(state)
    small = sum(leaf.nbytes for leaf in leaves) <= LARGEST_STATE_BYTES
    return small and all(leaf.ndim <= 2 for leaf in leaves)


class Chunks:
    """Runs steps in a compiled loop. A step gives the same bits wherever a chunk of them is cut."""

    def __init__(self, step: Step, most: int, check: Callable[[Batch], None]) -> None:
        """`check` sees the held batches together, which costs less than one at a time."""
        self._most, self._check = most, check
        loop = partial(_loop, jax.jit(step))  # so that it is traced once, for its shapes and loops
        self._loop = jax.jit(loop, donate_argnums=0)
        self._scan = jax.jit(partial(loop, count=SCAN_STEPS), donate_argnums=(0, 1))
        self._rows: list[np.ndarray] = []  # the arrays of the held batches, stacked
        self._structure: Any = None  # how they are nested
        self._first: tuple[Any, ...] = ()  # the other arguments of the first of those steps
        self._held: list[Stats] = []
        self._sent: list[tuple[list[Stats], Stats]] = []  # with their stats, stacked
        self._compiled = False

    def add(self, state: State, batch: Batch, *arguments: Any) -> tuple[State, Stats]:
        """Holds a step back until there are enough. Its stats are a dict that `flush` fills."""
        arrays, structure = jax.tree.flatten(batch)
        if self._held and not (structure == self._structure and self._fits(arrays)):
            state = self._dispatch(state)
        if not self._held:
            fitting = LARGEST_CHUNK_BYTES // sum(array.nbytes for array in arrays)
            room = max(1, min(self._most, fitting))
            self._rows = [np.empty((room, *array.shape), array.dtype) for array in arrays]
            self._structure, self._first = structure, arguments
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
            found = Stacked(stacked, len(steps)).on_host().each()
            for stats, values in zip(steps, found, strict=True):
                stats.update(values)
        self._sent.clear()
        return state

    def run_on_dataset(
        self, state: State, dataset: Dataset, rows: np.ndarray, *arguments: Any
    ) -> tuple[State, Stacked]:
        """Makes a step for each line of `rows`. `arguments` are those of the first step."""
        count, remainder = len(rows), len(rows) % SCAN_STEPS
        rows = np.pad(rows, [(0, MOST_JOINED_STEPS - count), (0, 0)])  # one shape, one program
        inputs = dataset, *jax.device_put((rows, *arguments))
        state, stats = self._loop(state, None, inputs, 0, remainder)
        for start in range(remainder, count, SCAN_STEPS):
            state, stats = self._scan(state, stats, inputs, start)
        return state, Stacked(stats, count)

    def _fits(self, arrays: list[np.ndarray]) -> bool:
        pairs = zip(self._rows, arrays, strict=True)
        return all(rows.shape[1:] == a.shape and rows.dtype == a.dtype for rows, a in pairs)

    def _dispatch(self, state: State) -> State:
        nest, count = self._structure.unflatten, len(self._held)
        self._check(nest(rows[:count] for rows in self._rows))
        state, stacked = self._loop(state, None, (None, nest(self._rows), *self._first), 0, count)
        if self._sent:  # bounds the work in flight, and keeps the device fed
            jax.block_until_ready(self._sent[-1][1])
        self._sent.append((self._held, stacked))
        self._held, self._compiled = [], True
        return state


@jax.jit
def gather_batch(dataset: Dataset, rows: jax.Array) -> Batch:
    """A negative row is padding, at the end of an epoch."""
    arrays, mask = dataset
    return jax.tree.map(lambda array: array[rows], arrays) | {"mask": mask * (rows >= 0)}


def _loop(
    step: Any, state: State, stats: Stats | None, inputs: Any, start: Any, count: Any
) -> tuple[State, Stats]:
    """Makes `count` steps from `start` on, and writes their stats in the layout of `Stacked`."""
    dataset, stacked, seed_and_step, lr_scale = inputs  # stacked batches, or rows of the dataset

    def arguments(index: jax.Array) -> tuple[Any, ...]:
        item = jax.tree.map(lambda array: array[index], stacked)
        batch = gather_batch(dataset, item) if dataset else item
        return batch, seed_and_step.at[1].add(index), lr_scale

    def blank(like: Any) -> Any:
        if _is_summary(like):
            return jax.tree.map(jnp.zeros_like, like)
        return jnp.zeros((len(jax.tree.leaves(stacked)[0]), *like.shape), like.dtype)

    def body(turn: Any, carry: tuple[State, Any]) -> tuple[State, Stats]:
        def put(column: Any, value: Any) -> Any:
            return value if _is_summary(value) else column.at[index].set(value)

        index = jnp.uint32(start + turn)
        state, own = step(carry[0], *arguments(index))
        return state, jax.tree.map(put, carry[1], own, is_leaf=_is_summary)

    if stats is None:
        shapes = step.eval_shape(state, *arguments(jnp.uint32(0)))[1]
        stats = jax.tree.map(blank, shapes, is_leaf=_is_summary)
    return jax.lax.fori_loop(0, count, body, (state, stats))


def _is_summary(value: Any) -> bool:
    return isinstance(value, Summary)
