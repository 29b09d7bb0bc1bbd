"""From a loss function to an update: microbatches, precision, clipping and the optimizer."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from trainkeel.backends.jax.arrays import is_inexact
from trainkeel.backends.jax.network import Network, Weights
from trainkeel.backends.jax.optimizers import Grouped, Rates, by_run_step, times
from trainkeel.backends.jax.shardings import Shardings, sharded_step, step_shardings
from trainkeel.backends.jax.tracing import refusing_lost_updates
from trainkeel.backends.jax.transforms import (
    compute_in_bf16,
    cut_into_shards,
    gather_on_use,
    rematerialise_blocks,
    report_gradients,
)
from trainkeel.backends.slices import refuse_written, slices_of
from trainkeel.base import probe
from trainkeel.base.errors import RunError
from trainkeel.data.source import Batch
from trainkeel.stats import LatestValue, Stats
from trainkeel.task import INDEX, Setup, State, call_with_info, current_step, named_arguments

log = logging.getLogger(__name__)

# It takes the model and a batch, and may name rng, step and index. Its "loss" is a Loss.
LossFunction = Callable[..., Stats]
LOSS_STREAM = 2**31 - 1  # the model's own streams are numbered from 0


def compute_dtype(setup: Setup) -> Any:
    return jnp.bfloat16 if setup.precision == "bf16" else jnp.float32


class Descent:
    def __init__(
        self, network: Network, setup: Setup, optimizer: optax.GradientTransformation | None = None
    ) -> None:
        self.network, self.setup = network, setup
        self.optimizer = optimizer or setup.optimizer(schedule=by_run_step(setup.schedule))
        self._grouped = None if optimizer else setup.optimizer
        self._warned: set[str] = set()

    def init(self, weights: Weights) -> optax.OptState:
        return self.optimizer.init(self.trained(weights))

    def bind(self, weights: Weights, rng: jax.Array | None = None) -> Any:
        """As `Network.bind`, with `train.precision`, `train.remat` and FSDP applied."""
        model = self.network.bind(weights, rng)
        deferring = self._deferring_all_reduce() if rng is not None else None
        if self.setup.precision == "bf16":
            compute_in_bf16(model, wide_tables=bool(deferring))
        if self.setup.remat and rng is not None:
            rematerialise_blocks(model, self._warn)
        if shardings := sharded_step() or deferring:
            gather_on_use(model, shardings, again=rng is not None and not self.setup.remat)
        return model

    def step(
        self, loss: LossFunction, weights: Weights, opt_state: Any, batch: Batch, rng: jax.Array
    ) -> tuple[Weights, optax.OptState, Stats]:
        batch = self.with_index(loss, batch)
        value, grads, after, stats = self.gradients(loss, weights, batch, rng)
        params, value_fn = self.trained(after), self.value_fn(loss, weights, batch, rng)
        stats = {"grad_norm": grad_norm(grads)} | stats
        updates, opt_state = self.updates(grads, opt_state, params, value, value_fn)
        return after | optax.apply_updates(params, updates), opt_state, stats

    def with_index(self, loss: LossFunction, batch: Batch) -> Batch:
        """Adds the rows' index if `loss` names it, so that it is cut into microbatches too."""
        info = None if self.setup.slices else current_step.get()
        if info and "index" in named_arguments(loss, 2):
            return batch | {INDEX: info.index}
        return batch

    def value_fn(
        self, loss: LossFunction, weights: Weights, batch: Batch, rng: jax.Array
    ) -> Callable[..., Any]:
        """Returns the mean loss as a function of the parameters, for a line search."""
        return lambda params: self.gradients(loss, weights | params, batch, rng, False)[0]

    def updates(
        self, grads: Weights, opt_state: Any, params: Weights, value: jax.Array, value_fn: Any
    ) -> tuple[Weights, optax.OptState]:
        """Clips the gradients, and returns the optimizer's updates with `run.lr_scale` applied."""
        extras = _accepted(self.optimizer.update, value=value, grad=grads, value_fn=value_fn)
        if probe.active:
            report_gradients(grads, probe.active)
        if self.setup.clip_norm:
            grads, _ = optax.clip_by_global_norm(self.setup.clip_norm).update(grads, ())

        def update() -> tuple[Weights, optax.OptState]:
            return self.optimizer.update(grads, opt_state, params, **extras)

        if isinstance(rates := self.setup.lr_scale, Rates):
            return rates.scale(update)
        updates, opt_state = update()  # with a Setup that was made by hand
        return times(updates, rates()), opt_state

    def trained(self, weights: Weights) -> Weights:
        """A frozen parameter gets no gradient, and so has no part in clipping either."""
        params = self.network.split(weights)[0]
        if not isinstance(self._grouped, Grouped):
            return params
        return {name: a for name, a in params.items() if not self._grouped.is_frozen(name, a)}

    def gradients(
        self,
        loss: LossFunction,
        weights: Weights,
        batch: Batch,
        rng: jax.Array,
        differentiate: bool = True,
    ) -> tuple[jax.Array, Weights, Weights, Stats]:
        """Returns the mean loss, its gradient, the weights after the forward pass, and stats."""
        if self.setup.slices:
            return self._by_slices(loss, weights, batch, rng, differentiate)

        of_total = bool(self._deferring_all_reduce())

        def one(weights: Weights, batch: Batch, rng: jax.Array) -> tuple[Any, ...]:
            def objective(params: Weights) -> tuple[jax.Array, tuple[Weights, Stats]]:
                mean, (written, stats) = self.mean_loss(loss, weights | params, batch, rng)
                return stats["loss"].total if of_total else mean, (written, stats)

            params = self.trained(weights) if differentiate else {}
            (value, (written, stats)), grads = jax.value_and_grad(objective, has_aux=True)(params)
            if shardings := sharded_step():
                grads = cut_into_shards(grads, shardings)
            return value, grads, weights | written, stats

        if (count := self.setup.microbatches) == 1:
            return one(weights, batch, rng)

        def accumulate(carry: tuple, part: tuple) -> tuple[tuple, Stats]:
            _, grads, weights, stats = one(carry[1], *part)
            if not of_total:  # a mean of means is wrong when the masks differ
                weight = _divisor(stats["loss"].weight)
                grads = {name: weight * grad for name, grad in grads.items()}
            sums = {k: sum + grads[k].astype(sum.dtype) for k, sum in carry[0].items()}
            return (sums, weights), stats

        # A microbatch takes every count-th row, so that each device keeps its own rows.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        params = self.trained(weights) if differentiate else {}
        zeros = {name: _widened(jnp.zeros_like(array)) for name, array in params.items()}
        (sums, weights), stacked = jax.lax.scan(
            accumulate, (zeros, weights), (parts, jax.random.split(rng, count))
        )
        weight = _divisor(_widened(stacked["loss"].weight).sum())
        grads = {name: (sum / weight).astype(params[name].dtype) for name, sum in sums.items()}
        stats = {name: _unstack(stat, count) for name, stat in stacked.items()}
        return _widened(stacked["loss"].total).sum() / weight, grads, weights, stats

    def _by_slices(
        self, loss: LossFunction, weights: Weights, batch: Any, rng: jax.Array, differentiate: bool
    ) -> tuple[jax.Array, Weights, Weights, Stats]:
        slices, params = slices_of(batch), self.trained(weights) if differentiate else {}
        # NNX's transforms write back even the parameters that they didn't change.
        averaged = self.network.batch_stats | self.network.trainable

        def one(weights: Weights, rows: Batch, number: jax.Array) -> tuple[Any, Stats]:
            def total(params: Weights) -> tuple[jax.Array, tuple[Weights, Stats]]:
                key = jax.random.fold_in(rng, number)
                _, (written, stats) = self.mean_loss(loss, weights | params, rows, key)
                return stats["loss"].total, (written, stats)

            grads, (written, stats) = jax.grad(total, has_aux=True)({k: weights[k] for k in params})
            if others := [k for k in written if k not in averaged or not is_inexact(weights[k])]:
                refuse_written(f"the model's {others[0]}")
            changes = {name: new - weights[name] for name, new in written.items()}
            terms = stats["loss"].total, jnp.asarray(stats["loss"].weight), grads, changes
            return jax.tree.map(_widened, terms), stats

        (total, weight, sums, changes), stats = slices.sum(one, weights, batch.rows)
        grads = {k: (sum / _divisor(weight)).astype(params[k].dtype) for k, sum in sums.items()}
        after = {
            k: weights[k] + (sum / slices.count).astype(weights[k].dtype)
            for k, sum in changes.items()
        }
        return total / _divisor(weight), grads, weights | after, stats

    def mean_loss(
        self, loss: LossFunction, weights: Weights, batch: Batch, rng: jax.Array
    ) -> tuple[jax.Array, tuple[Weights, Stats]]:
        """Also returns the arrays that the model wrote to, such as batch norm's, and the stats."""
        model = self.bind(weights, rng)
        before, read_as_fixed = self.network.weights(model), self.network.watch_streams(model)
        batch, written = dict(batch), {}
        own = {"index": batch.pop(INDEX)} if INDEX in batch else {}
        if "rng" in named_arguments(loss, 2):
            own["rng"] = jax.random.fold_in(rng, LOSS_STREAM)
        with refusing_lost_updates(model):
            stats = call_with_info(loss, model, batch, **own)
        for name in read_as_fixed():
            self._warn(
                f"The model reads the key of its stream {name}, which is new in each step. Keep a "
                "key that must stay fixed in an nnx.Variable."
            )
        for name, new in self.network.weights(model).items():
            if name not in weights:
                self._warn(f"{name} is made during a step, and isn't kept. Make it in __init__.")
            elif new is not before[name]:
                written[name] = self._stored(name, new, before[name], weights[name])
        return stats["loss"].total / _divisor(stats["loss"].weight), (written, stats)

    def _deferring_all_reduce(self) -> Shardings | None:
        """Returns the shardings if XLA can all-reduce the gradients once, after the microbatches.

        It does so only if the loop does nothing but add them. So the loop then differentiates each
        total, and not a mean that it must multiply again. The compiler for CPUs has no such pass.
        """
        on = step_shardings()
        replicated = on and on.platform != "cpu" and on.mesh.size > on.shard_size == 1
        return on if replicated and self.setup.microbatches > 1 else None

    def _stored(self, name: str, new: jax.Array, given: jax.Array, old: jax.Array) -> jax.Array:
        """Returns what the model wrote, in the state's dtype. It got `old` cast, as `given`."""
        if jnp.result_type(old.dtype, new) != old.dtype:
            change = f"turns {name} from {old.dtype} into {new.dtype}"
            fix = "Give it its final type in __init__."
            if is_inexact(new) and not is_inexact(old):
                raise RunError(f"the model {change}. {fix}")
            self._warn(f"The model {change}, which is cast back after each step. {fix}")
        if given.dtype != old.dtype:  # NNX's transforms write back even what they didn't change
            return jnp.where(new == given, old, new.astype(old.dtype))
        return new.astype(old.dtype)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


class LossTask:
    """The usual task: one model, one optimizer. A subclass writes `loss`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.network = Network(self.make_model)
        self.descent = Descent(self.network, setup)

    def make_model(self, rngs: nnx.Rngs) -> nnx.Module:
        """Override this to add what the task learns beside the model, such as a temperature."""
        return self.setup.model(rngs=rngs)

    def loss(self, model: Any, batch: Batch, *args: Any, **named: Any) -> Stats:
        raise NotImplementedError

    def metrics(self, model: Any, batch: Batch, *args: Any, **named: Any) -> Stats:
        """Returns the stats of an evaluation."""
        return call_with_info(self.loss, model, batch)

    def init(self, rng: jax.Array) -> State:
        weights = self.network.init(rng)
        return {"model": weights, "optimizer": self.descent.init(weights)}

    def train_step(self, state: State, batch: Batch, rng: jax.Array) -> tuple[State, Stats]:
        weights, opt_state, stats = self.descent.step(
            self.loss, state["model"], state["optimizer"], batch, rng
        )
        return state | {"model": weights, "optimizer": opt_state}, stats

    def eval_step(self, model: Weights, batch: Batch) -> Stats:
        return call_with_info(self.metrics, self.descent.bind(model), batch)


def grad_norm(grads: Weights) -> LatestValue:
    return LatestValue(optax.tree.norm(jax.tree.map(_widened, grads)))


def _divisor(weight: Any) -> jax.Array:
    """Returns the weight in 32 bits or more, and 1 in place of 0."""
    weight = _widened(jax.lax.stop_gradient(jnp.asarray(weight)))
    return jnp.where(weight == 0, 1, weight)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _accepted(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def _unstack(stat: Any, count: int) -> list[Any]:
    leaves, structure = jax.tree.flatten(stat)
    return [structure.unflatten([leaf[i] for leaf in leaves]) for i in range(count)]
