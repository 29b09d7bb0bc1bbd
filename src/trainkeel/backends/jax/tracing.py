"""Python values that become constants of a traced step: attributes, and random numbers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from flax import nnx

from trainkeel.backends.jax.arrays import as_numbers, copy_to, from_numbers
from trainkeel.backends.jax.shardings import Shardings
from trainkeel.base import attributes, wire
from trainkeel.base.errors import RunError
from trainkeel.base.rng import seed_for_step
from trainkeel.base.tree import dotted
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.data.generators import find_generators, get_states, global_generators
from trainkeel.task import State

log = logging.getLogger(__name__)


TRACES_BEFORE_WARNING = 10


class Constants:
    """The attributes of the task that a step read when it was traced."""

    def __init__(self, task: Any, seed: int, what: str) -> None:
        self._task, self._seed, self._what, self._traces = task, seed, what, 0
        self._reads: dict[str, Any] = {}
        self.changed_by_step: list[str] = []  # Python runs only in a trace, so each step needs one

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function for jit, and forgets what earlier ones have read."""
        self._reads, self.changed_by_step = {}, []

        def watched(*args: Any) -> Any:
            seed_for_step(self._seed, "trace")
            objects = attributes.find_objects({"task": self._task})
            before = wire.digest(get_states(generators := _generators_of(objects)))
            with attributes.recording_reads(objects) as reads:
                result = step(*args)
            # The thread that reads the data may have drawn instead, so see if the program changes.
            if before != wire.digest(get_states(generators)) and _varies(step, args):
                raise RunError(
                    f"{self._what} draws from a Python or NumPy generator. JAX traces it once, so "
                    "every step would get the same numbers. Add an rng argument to the method, and "
                    "draw with jax.random."
                )
            for name, value in attributes.changed(reads).items():
                if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
                    raise RunError(
                        f"{self._what} updates {name} with a traced array, which can't outlive the "
                        "step. Keep it in the state, or in an nnx.Variable of the model."
                    )
                self.changed_by_step.append(name)
            self._reads = reads | self._reads
            return result

        return watched

    def are_stale(self) -> bool:
        """Whether the step must be traced again. Call `watch` anew if so."""
        names = self.changed_by_step or list(attributes.changed(self._reads))
        self._traces += bool(names)
        if names and self._traces == TRACES_BEFORE_WARNING:
            log.warning(
                f"{self._what} is compiled again each time that {names[0]} changes, which is slow. "
                "Compute it from a step argument of the method, or keep it in the state."
            )
        return bool(names)


@contextmanager
def refusing_lost_updates(model: nnx.Module) -> Iterator[None]:
    """Each step gets a new copy of the model, so a counter on a layer would start again."""
    layers = {
        dotted(("model", *path)): layer
        for path, layer in nnx.iter_modules(model)
        if not attributes.is_installed(type(layer))
    }
    with attributes.recording_reads(layers) as reads:
        yield
    for name, value in attributes.changed(reads).items():
        is_counter = type(value) in (int, float) and reads[name][1] != attributes.fingerprint(None)
        if is_counter or attributes.generator_state(value):
            raise RunError(
                f"the step updates {name}, a plain attribute of the model, which JAX wouldn't "
                "keep. Make it an nnx.Variable, or an nnx.Rngs for random numbers."
            )


def _generators_of(objects: dict[str, Any]) -> dict[Any, Any]:
    """The global generators, and any that these objects hold or that their code names."""
    values = [value for each in objects.values() for value in vars(each).values()]
    own = [value for value in values if not type(value).__module__.startswith("trainkeel.")]
    return global_generators() | dict(
        enumerate(find_generators([*map(type, objects.values()), own]))
    )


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
