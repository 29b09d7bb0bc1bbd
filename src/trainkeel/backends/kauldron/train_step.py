"""The template's tasks, trained by Kauldron's `TrainStep`.

A `LossTask` becomes the model, loss, metric and optimizer of a `kd.train.Trainer`, whose stock step
takes the gradient and applies the update. The Trainer is built anew in each trace of the run's
step, so that its parts can close over that trace's key and learning rate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen
from kauldron import kd

from trainkeel.backends.jax.descent import Descent, LossTask, grad_norm
from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.data.source import Batch
from trainkeel.stats import Stats
from trainkeel.task import State, Task


class TaskRuntime(JaxRuntime):
    logs_latest_step = True

    def task_step(self, task: Task) -> Callable[..., tuple[State, Stats]]:
        if isinstance(task, LossTask) and _has_stock_update(task):
            return partial(loss_task_step, task)
        return partial(custom_task_step, super().task_step(task))


def loss_task_step(
    task: LossTask, state: State, batch: Batch, rng: jax.Array
) -> tuple[State, Stats]:
    descent, weights = task.descent, state["model"]
    params, batch = descent.trained(weights), descent.with_index(task.loss, batch)

    def update(grads: Any, opt_state: optax.OptState, _: Any) -> tuple[Any, optax.OptState]:
        value, current = grads["forward"]
        value_fn = descent.value_fn(task.loss, weights, batch, rng)
        updates, opt_state = descent.updates(grads["weights"], opt_state, current, value, value_fn)
        return grads | {"weights": updates}, opt_state

    trainer = kd.train.Trainer(
        train_ds=None,
        model=TaskModel(task, rng),
        train_losses={"loss": kd.losses.Value(values="preds.loss")},
        train_metrics={"stats": TaskStats()},
        optimizer=optax.GradientTransformation(descent.optimizer.init, update),
        sharding=PlacedByRuntime(),
    )
    before = kd.train.TrainState(
        step=0,  # the task and the schedule read the run's step
        params={"weights": params, "forward": (jnp.zeros(()), params)},
        collections={"weights": weights},
        opt_state=state["optimizer"],
    )
    after, aux = trainer.trainstep.step(before, batch, return_metrics=True)
    weights = dict(after.collections["weights"])
    for name, updated in after.params["weights"].items():
        weights[name] = updated + (weights[name] - params[name])  # keeps the model's own writes
    return state | {"model": weights, "optimizer": after.opt_state}, aux.metric_states["stats"]


class TaskModel(linen.Module):
    """The task's NNX model and its loss, as the Linen module that Kauldron applies.

    Kauldron hands an optimizer only gradients. So the loss, which a line search needs, and the
    parameters as the forward pass left them reach it as the gradient of `params["forward"]`.
    """

    task: LossTask
    rng: jax.Array

    def __call__(self, batch: Batch) -> dict[str, Any]:
        descent, params = self.task.descent, self.variables["params"]
        # Kauldron differentiates all of its context, and the task needn't be able to.
        weights, batch = jax.lax.stop_gradient((self.variables["weights"], batch))
        if descent.setup.microbatches == 1:
            weights |= params["weights"]
            value, (written, stats) = descent.mean_loss(self.task.loss, weights, batch, self.rng)
            after = weights | written
        else:  # Kauldron has no microbatches
            value, grads, after, stats = descent.gradients(self.task.loss, weights, batch, self.rng)
            value += _zero_with_gradient(params["weights"], grads)
        for name, array in after.items():
            self.put_variable("weights", name, array)
        forward = jax.lax.stop_gradient((value.astype(float), descent.trained(after)))
        return {"loss": value + _zero_with_gradient(params["forward"], forward), "stats": stats}


class TaskStats:
    """Stands for a Kauldron metric, to bring the task's stats out of the step."""

    def get_state_from_context(self, context: kd.train.Context) -> Stats:
        return {"grad_norm": grad_norm(context.grads["weights"])} | context.preds["stats"]


def custom_task_step(
    step: Callable[..., tuple[State, Stats]], state: State, batch: Batch, rng: jax.Array
) -> tuple[State, Stats]:
    trainstep = CustomStep(task_step=partial(step, rng=rng), sharding=PlacedByRuntime())
    before = kd.train.TrainState(step=0, params=state, collections={}, opt_state=None)
    after, aux = trainstep.step(before, batch, return_metrics=True)
    return after.params, aux.metric_states


@dataclass(frozen=True, kw_only=True, eq=False)
class CustomStep(kd.train.TrainStep):
    """For a task that makes its own update. Overriding `_step` is Kauldron's way to do that."""

    task_step: Callable[[State, Batch], tuple[State, Stats]]

    def _step(self, state: kd.train.TrainState, batch: Batch) -> tuple[Any, kd.train.Context]:
        after, stats = self.task_step(state.params, batch)
        context = kd.train.Context(step=state.step, batch=batch, metric_states=stats)
        return state.replace(params=after), context


@dataclass(frozen=True, kw_only=True)
class PlacedByRuntime(kd.sharding.ShardingStrategy):
    """Constrains nothing, since the runtime places the arrays as `cluster.sharding` says."""

    aux: None = None
    state = None


def _has_stock_update(task: LossTask) -> bool:
    if getattr(task.train_step, "__func__", None) is not LossTask.train_step:
        return False
    return type(task.descent).step is Descent.step


@jax.custom_vjp
def _zero_with_gradient(tree: Any, gradient: Any) -> jax.Array:
    """Returns a zero which, added to the loss, gives `tree` that gradient."""
    return jnp.zeros(())


_zero_with_gradient.defvjp(lambda _, grad: (jnp.zeros(()), grad), lambda grad, _: (grad, None))
