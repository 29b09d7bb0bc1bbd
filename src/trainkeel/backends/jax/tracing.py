"""Checks on a traced step: which Python values it froze, and whether bf16 and remat apply."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from flax import nnx
from flax.errors import TraceContextError
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives

from trainkeel.base import attributes, wire
from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.rng import seed_for_step
from trainkeel.base.tree import dotted
from trainkeel.config.schema import Train
from trainkeel.data.generators import find_generators, get_states, global_generators
from trainkeel.run import user_code

log = logging.getLogger(__name__)

TRACES_BEFORE_WARNING = 10
MOST_WIDE_SHARE = 0.01  # of the matmul FLOPs: a router or a rotary table may well want float32
_UNSEEDED = re.compile(rb"(default_rng|RandomState|Random)\(\)")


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
            generators = _generators_of(objects)
            before = wire.digest(get_states(generators))
            with attributes.recording_reads(objects) as reads:
                result = step(*args)
            changed = attributes.changed(reads)
            if before != wire.digest(get_states(generators)):
                draws = _draws_again(step, args, generators)  # or else another thread has drawn
            else:
                draws = not changed and _has_unseeded_generator() and _varies(step, args)
            if draws:
                raise RunError(
                    f"{self._what} draws from a Python or NumPy generator. JAX traces it once, so "
                    "every step would get the same numbers. Add an rng argument to the method, and "
                    "draw with jax.random."
                )
            for name, value in changed.items():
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
        """Whether the step must be traced again. If so, call `watch` again."""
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
    """Returns the global generators, and any that these objects hold or that their code names."""
    values = [value for each in objects.values() for value in attributes.values_of(each).values()]
    own = [value for value in values if not type(value).__module__.startswith("trainkeel.")]
    return global_generators() | dict(
        enumerate(find_generators([*map(type, objects.values()), own]))
    )


def _draws_again(step: Callable[..., Any], args: tuple[Any, ...], generators: Any) -> bool:
    before = wire.digest(get_states(generators))
    _trace_anew(step, args)
    return before != wire.digest(get_states(generators))


def _has_unseeded_generator() -> bool:
    """A generator that the step makes and drops shows only in the program, at two more traces."""
    return any(map(_UNSEEDED.search, user_code.sources().values()))


def _varies(step: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    return _trace_anew(step, args).lower().as_text() != _trace_anew(step, args).lower().as_text()


def _trace_anew(step: Callable[..., Any], args: tuple[Any, ...]) -> jax.stages.Traced:
    """Wraps `step` in a new function, since JAX keeps the trace of one that it has seen."""
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), args)
    return jax.jit(lambda *args: step(*args)).trace(*shapes)


def audited(step: Callable[..., Any], train: Train) -> Callable[..., Any]:
    """Checks that bf16 and remat took effect. The step is traced once, to the same program."""
    bf16, remat = train.precision == "bf16", train.remat
    warned = False

    def checked(*args: Any) -> Any:
        nonlocal warned
        inlined = jax.jit(lambda *args: step(*args), inline=True)  # new, so it has no old trace
        try:
            operations = list(_differentiated(inlined.trace(*args).jaxpr.jaxpr))
        except (TraceContextError, jax.errors.UnexpectedTracerError) as error:
            if not remat:
                raise
            raise RunError(
                "train.remat takes no block that is called inside jax.lax.scan, or that hands on "
                "an array without returning it. Change that, or set it to false and use nnx.remat "
                f"where it fits. The step raised {type(error).__name__}."
            ) from error
        if remat and not any(op.primitive is primitives.remat_p for op, _ in operations):
            raise UsageError(
                "train.remat has no effect: the step differentiates no block. Keep the model's "
                "blocks in an nnx.List, call each as block(x), and bind the model with Descent. "
                "Or use nnx.remat yourself."
            )
        if bf16 and not warned and (message := _wide_products(operations)):
            warned = True
            log.warning(message)
        return inlined(*args)

    return checked if bf16 or remat else step


def _differentiated(
    jaxpr: Jaxpr, inside: bool = False, times: int = 1
) -> Iterator[tuple[JaxprEqn, int]]:
    """Yields each operation of the forward and backward passes, and how often it runs."""
    for op in jaxpr.eqns:
        if within := inside or "jvp(" in str(op.source_info.name_stack):
            yield op, times
        repeats = op.params["length"] if op.primitive is primitives.scan_p else 1
        for inner in jaxprs_in_params(op.params):
            yield from _differentiated(inner, within, times * repeats)


def _wide_products(operations: list[tuple[JaxprEqn, int]]) -> str | None:
    total, wide = 0, Counter[str]()
    for op, times in operations:
        if work := times * _multiplications(op):
            total += work
            rounds = str(op.params["precision"]).startswith("BF16_BF16")
            operands: list[Any] = [var.aval for var in op.invars]
            if not rounds and any(array.dtype.itemsize > 2 for array in operands):
                wide[" by ".join(f"{a.dtype}{list(a.shape)}" for a in operands)] += work
    if wide.total() <= MOST_WIDE_SHARE * total:
        return None
    return (
        f"train.precision=bf16, but {wide.total() / total:.0%} of the matmul FLOPs "
        f"aren't in bf16. The largest is {wide.most_common(1)[0][0]}. Cast its operands to "
        "compute_dtype(setup), and give Flax's layers dtype=None."
    )


def _multiplications(op: Any) -> int:
    if op.primitive is primitives.dot_general_p:
        (summed, _), _ = op.params["dimension_numbers"]
        return op.outvars[0].aval.size * math.prod(op.invars[0].aval.shape[a] for a in summed)
    if op.primitive is primitives.conv_general_dilated_p:
        kernel, axes = op.invars[1].aval, op.params["dimension_numbers"].rhs_spec
        return op.outvars[0].aval.size * math.prod(kernel.shape[a] for a in axes[1:])
    return 0
