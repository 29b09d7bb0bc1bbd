"""A train set on the device, and steps that gather their batches from it in one compiled loop."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainkeel.backends.jax.chunks import Step
from trainkeel.cluster.stacked import Stacked
from trainkeel.data.feed import MOST_JOINED_STEPS
from trainkeel.data.source import Batch
from trainkeel.stats import Stats, Summary
from trainkeel.task import State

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
