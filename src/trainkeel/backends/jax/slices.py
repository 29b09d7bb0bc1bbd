"""`train.slices` on JAX: each device computes whole slices, under `shard_map`.

XLA rounds differently as it fuses, simplifies or divides a computation in other ways. So a slice is
compiled apart from all that surrounds it. In the rest of the step, each operation rounds by itself,
and each sum is computed whole on every device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.lax import optimization_barrier
from jax.sharding import PartitionSpec

from trainkeel.backends.jax.arrays import checksums
from trainkeel.backends.jax.shardings import Shardings, on_one_device
from trainkeel.backends.slices import Plan, SlicedBatch
from trainkeel.base.tree import leaves
from trainkeel.cluster.placement import AXES
from trainkeel.data.source import Batch
from trainkeel.stats import Stats, Summary

CHECKSUMS = "(checksums)"  # among a step's stats: one for each device, of the terms that it made
# The rounding of these depends on how their operands are divided among devices.
_SUMS = (
    *("reduce", "reduce_sum", "reduce_prod", "reduce_window", "reduce_window_sum", "scatter-add"),
    *("cumsum", "cumprod", "cumlogsumexp", "dot_general", "conv_general_dilated", "fft"),
    *("ragged_dot_general", "triangular_solve"),
)
_EXACT = (
    *("reshape", "broadcast_in_dim", "slice", "squeeze", "transpose", "select_n", "shard_map"),
    *("optimization_barrier", "sharding_constraint"),
)

# From the weights, a slice's rows and its number, to a tree of terms to add up, and stats.
OneSlice = Callable[[Any, Batch, jax.Array], tuple[Any, Stats]]


class Slices:
    def __init__(self, count: int, on: Shardings, with_checksums: bool) -> None:
        self.count, self._on, self._with_checksums = count, on, with_checksums

    def train_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def sliced(state: Any, batch: Batch, rng: jax.Array) -> Any:
            return step(state, SlicedBatch(batch, self), rng)

        return with_fixed_rounding(sliced, self._on)

    def sum(self, one: OneSlice, weights: Any, batch: Batch) -> tuple[Any, Stats]:
        """Returns the sum of the terms, and a list for each stat, in the order of the slices."""
        plan = Plan(self.count, self._on.mesh.size, self._on.shard_size > 1)
        totals, stats = self._run(plan, one, weights, batch)
        return jax.tree.map(optimization_barrier, self._on.place_state(totals)), stats

    def stats(self, one: Callable[..., Stats], weights: Any, batch: Batch, rng: jax.Array) -> Stats:
        """Evaluates each slice with a key of its own."""

        def no_terms(weights: Any, rows: Batch, number: jax.Array) -> tuple[Any, Stats]:
            return (), one(weights, rows, jax.random.fold_in(rng, number))

        plan = Plan(self.count, self._on.mesh.size, sharded=False)
        _, stats = self._run(plan, no_terms, weights, batch)
        return {name: value for name, value in stats.items() if name != CHECKSUMS}

    def _run(self, plan: Plan, one: OneSlice, weights: Any, batch: Batch) -> tuple[Any, Stats]:
        order, by_device = np.ravel(plan.numbers), PartitionSpec(AXES)
        shapes: list[tuple[int, ...]] = []

        @jax.jit  # so that it is traced once, for its shapes and for the loop
        def compute(weights: Any, part: tuple[Batch, jax.Array]) -> tuple[Any, Stats]:
            with on_one_device():
                return one(weights, *part)

        def apart(weights: Any, part: tuple[Batch, jax.Array]) -> tuple[Any, Stats]:
            """XLA optimises a branch by itself, and so alike inside a loop and outside one."""
            like = jax.eval_shape(compute, weights, part)
            zeros = partial(jax.tree.map, jnp.zeros_like, like)
            always = optimization_barrier(True)
            terms, stats = jax.lax.cond(always, lambda: compute(weights, part), zeros)
            shapes[:] = [term.shape for term in jax.tree.leaves(terms)]
            if self._with_checksums:
                stats = stats | {CHECKSUMS: checksums(jax.tree.leaves(terms)).sum()}
            return terms, stats

        @partial(
            jax.shard_map,
            mesh=self._on.mesh,
            in_specs=(PartitionSpec(), by_device),
            out_specs=by_device,
            check_vma=False,  # or JAX would all-reduce the gradients itself
        )
        def on_device(weights: Any, parts: Any) -> tuple[Any, Stats]:
            return _add_up(plan, partial(apart, weights), parts)

        parts = jax.tree.map(lambda array: array.reshape(plan.count, -1, *array.shape[1:]), batch)
        if (order != np.arange(plan.count)).any():
            parts = jax.tree.map(lambda array: array[order], parts)
        flat, stacked = on_device(weights, (parts, jnp.asarray(order)))
        totals = [
            array[: np.prod(shape, dtype=int)].reshape(shape)
            for array, shape in zip(jax.tree.leaves(flat), shapes, strict=True)
        ]
        stats = {CHECKSUMS: stacked.pop(CHECKSUMS)} if self._with_checksums else {}
        stacked = jax.lax.with_sharding_constraint(stacked, self._on.replicated)
        for name, value in stacked.items():
            each = [jax.tree.map(lambda a, at=at: a[at], value) for at in np.argsort(order)]
            stats[name] = each[0] if isinstance(value, Summary) else [s for _, s in leaves(each)]
        return jax.tree.structure(flat).unflatten(totals), stats


def _add_up(plan: Plan, one: Callable[[Any], tuple[Any, Stats]], parts: Any) -> tuple[Any, Stats]:
    """Runs on one device, and returns its piece of each flattened sum. Each level is a scan."""
    depth = plan.own.bit_length() - 1

    def exchange(term: jax.Array) -> jax.Array:
        pieces = jnp.pad(term.ravel(), (0, -term.size % plan.devices)).reshape(plan.devices, -1)
        if plan.devices > 1:
            pieces = jax.lax.all_to_all(pieces, AXES, 0, 0, tiled=True)
        return plan.add_pieces(pieces)

    def tree(level: int, parts: Any) -> tuple[Any, Stats]:
        if level:
            terms, stats = _scan_sum(partial(tree, level - 1), parts, like[level - 1], jnp.add)
        else:
            terms, stats = one(parts)
        return (jax.tree.map(exchange, terms) if level == exchanged else terms), stats

    def add_trees(total: jax.Array, trees: jax.Array) -> jax.Array:
        return sum(trees, start=total)

    exchanged = 0 if plan.sharded else depth
    whole, _ = jax.eval_shape(one, jax.tree.map(lambda array: array[0], parts))
    pieces = jax.eval_shape(partial(jax.tree.map, exchange), whole)
    like = [pieces if plan.sharded else whole] * depth
    nested = jax.tree.map(lambda a: a.reshape(plan.rounds, *[2] * depth, *a.shape[1:]), parts)
    piece = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), pieces)
    totals, stats = _scan_sum(partial(tree, depth), nested, piece, add_trees)
    count = plan.count // plan.devices
    return totals, jax.tree.map(lambda a: a.reshape(count, *a.shape[depth + 1 :]), stats)


def _scan_sum(one: Callable[[Any], Any], parts: Any, like: Any, add: Any) -> tuple[Any, Stats]:
    def accumulate(total: Any, part: Any) -> tuple[Any, Stats]:
        terms, stats = one(part)
        return jax.tree.map(add, total, terms), stats

    # Adding to -0.0 changes no bit, not even the sign of a zero.
    zeros = jax.tree.map(lambda array: jnp.full(array.shape, -0.0, array.dtype), like)
    return jax.lax.scan(accumulate, zeros, parts)


def with_fixed_rounding(function: Callable[..., Any], on: Shardings) -> Callable[..., Any]:
    """Wraps a function of arrays, so that it rounds alike under any sharding."""

    def whole(array: Any) -> Any:
        """It is flattened, since the order of a sum follows its operand's layout in memory."""
        flat = jax.lax.with_sharding_constraint(
            optimization_barrier(jnp.ravel(array)), on.replicated
        )
        return optimization_barrier(flat).reshape(jnp.shape(array))

    def rewritten(param: Any) -> Any:
        """Takes the body of a loop, a branch or a call, or a tuple of branches."""
        if type(param) is tuple:
            return tuple(map(rewritten, param))
        if not isinstance(param, ClosedJaxpr):
            return param
        return jax.make_jaxpr(partial(evaluate, param))(*param.in_avals)

    def evaluate(closed: ClosedJaxpr, *args: Any) -> list[Any]:
        jaxpr, zero = closed.jaxpr, optimization_barrier(np.uint8(0))
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

        def read(variables: Any) -> list[Any]:
            return [each.val if isinstance(each, Literal) else known[each] for each in variables]

        for op in jaxpr.eqns:
            given, name = read(op.invars), op.primitive.name
            if name == "jit":
                results = evaluate(op.params["jaxpr"], *given)
            elif name in _SUMS:
                results = list(map(whole, _apply(op, list(map(whole, given)), op.params)))
            elif name == "div" and _is_real(op.outvars[0].aval):
                # XLA may multiply by the reciprocal of a divisor that it knows to be broadcast.
                results = [_opaque(given[0] / _opaque(given[1], _bits(given[0]) & zero), zero)]
            else:
                results = _apply(op, given, {k: rewritten(v) for k, v in op.params.items()})
                results = results if name in _EXACT else [_opaque(each, zero) for each in results]
            known.update(zip(op.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def wrapped(*args: Any) -> Any:
        # In a new function, since JAX keeps the trace of one that it has seen.
        traced, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*args)
        return jax.tree.structure(shapes).unflatten(evaluate(traced, *jax.tree.leaves(args)))

    return wrapped


def _apply(op: JaxprEqn, operands: list[Any], params: dict[str, Any]) -> list[Any]:
    with op.ctx.manager:
        results = op.primitive.bind(*operands, **op.primitive.get_bind_params(params))
    return results if op.primitive.multiple_results else [results]


def _opaque(array: Any, zero: jax.Array) -> Any:
    """Returns the same bits. XLA may fuse this, unlike a barrier, but can't rewrite across it."""
    if not _is_real(array):
        return array
    return jax.lax.bitcast_convert_type(_bits(array) ^ zero, jnp.result_type(array))


def _bits(array: Any) -> jax.Array:
    return jax.lax.bitcast_convert_type(array, f"uint{8 * jnp.result_type(array).itemsize}")


def _is_real(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)
