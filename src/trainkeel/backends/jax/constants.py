"""Random numbers that Python draws during a trace, and that become constants of the program."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from trainkeel.backends.jax.arrays import as_numbers, copy_to, from_numbers
from trainkeel.backends.jax.shardings import Shardings
from trainkeel.base import chance, wire
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.task import State

log = logging.getLogger(__name__)


def with_fixed_draws(step: Callable[..., Any], seed: int, what: str) -> Callable[..., Any]:
    """For jit. Global generators give `step` the same numbers in each attempt and on each rank."""
    warned = False

    def fixed(*args: Any) -> Any:
        nonlocal warned
        chance.seed_for_step(seed, "trace")
        before = chance.states()
        result = step(*args)
        # The thread that reads the data may have drawn instead, so see if the program changes.
        if not warned and chance.drawn_since(before) and _varies(step, args):
            warned = True
            log.warning(
                f"{what} draws from Python's or NumPy's global generator. JAX traces it once, so "
                "every call gets the same numbers. Use jax.random, with the step's rng or the "
                "model's rngs."
            )
        return result

    return fixed


def _varies(step: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), args)
    # A new function each time, since JAX keeps the trace of one that it has seen.
    first, second = (jax.jit(lambda *args: step(*args)).lower(*shapes) for _ in range(2))
    return first.as_text() != second.as_text()


def ranks_agree(program: jax.stages.Lowered, peers: Peers) -> bool:
    if peers.size == 1:
        return True
    return len(peers.tally("the first weights", wire.digest(program.as_text()), most=2)) == 1


def from_rank_zero(init: Callable[[], State], shardings: Shardings, peers: Peers) -> State:
    """Rank 0 makes the whole state on one device, and sends it to the others an array at a time."""
    if peers.rank == 0:
        log.info("The ranks drew different first weights, so all of them start from rank 0's.")

    def share(leaf: Any) -> jax.Array:
        numbers = rank_zero_call(peers, "the first weights", lambda: np.asarray(as_numbers(leaf)))
        return from_numbers(copy_to(shardings.of(leaf.shape), numbers), leaf)

    return jax.tree.map(share, jax.jit(init)() if peers.rank == 0 else jax.eval_shape(init))
