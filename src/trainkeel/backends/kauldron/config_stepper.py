"""Steps by the user's own Kauldron Trainer, and its state in the form that a run saves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from kauldron import kd

from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.backends.kauldron import driver
from trainkeel.backends.kauldron.writer import memory_writer
from trainkeel.data.batches import Item
from trainkeel.stats import Loss, Stats, Summary
from trainkeel.task import State


@dataclass
class ConfigStepper(driver.KauldronStepper):
    runtime: JaxRuntime
    own: kd.train.Trainer

    def __post_init__(self) -> None:
        super().__post_init__()
        self._writer = memory_writer(self.session)
        self._state = self.train_state()
        self.values: dict[str, Any] = {}  # the latest step's metrics and summaries, on rank 0

    def trainer(self, **parts: Any) -> kd.train.Trainer:
        parts["checkify_error_categories"] = frozenset()  # `_update` raises these
        return self.own.replace(stop_after_steps=None, **parts)

    def train_state(self) -> kd.train.TrainState:
        return train_state(self.state, self.progress.step)

    def _update(self, batch: Any, step: int) -> tuple[State, Stats]:
        trainer = self.own
        logged = step == self.last_step or step % self.session.config.train.log_every == 0
        summarised = bool(trainer.train_summaries) and step % trainer.log_summaries_every == 0
        with self.runtime.timed():
            self._state, aux = trainer.trainstep.step(
                self._state,
                batch,
                return_losses=True,  # each step's, to stop at the first that isn't finite
                return_metrics=logged,
                return_summaries=summarised,
                checkify_error_categories=trainer.checkify_error_categories,
            )
            if trainer.checkify_error_categories:
                jax.device_get(aux.error).throw()
            if logged or summarised:
                self._writer.write_step_metrics(
                    step=step - 1, aux=aux, schedules=trainer.schedules, log_summaries=summarised
                )
            self.values = self._writer.take()
            stats = self.runtime.throttle({"loss": Loss(_total(aux.loss_states), 1.0)})
        return run_state(self._state, like=self.state), stats

    def _window_values(self) -> dict[str, Any]:
        scalars = {k: v for k, v in self.values.items() if not isinstance(v, Summary)}
        return {"loss": self.progress.window["loss"].compute()} | scalars


class ConfigLoop(driver.KauldronLoop):
    stepper: ConfigStepper

    def after_step(self, item: Item) -> None:
        values = self.stepper.values  # summaries keep the file's own cadence
        if summaries := {f"train/{k}": v for k, v in values.items() if isinstance(v, Summary)}:
            self.curves.write(summaries)
        super().after_step(item)


def train_state(state: State, step: int) -> kd.train.TrainState:
    collections = {**state["model"], **state["collections"]}
    return kd.train.TrainState(
        step=kd.sharding.device_put(step, kd.sharding.REPLICATED),
        params=collections.pop("params"),
        collections=collections,
        opt_state=state["optimizer"],
    )


def run_state(state: kd.train.TrainState, like: State | None = None) -> State:
    """`model` is exported, so a collection that holds random keys is kept beside it."""
    variables = {"params": state.params, **state.collections}
    beside = like["collections"] if like else set(_with_keys(variables))
    return {
        "model": {name: part for name, part in variables.items() if name not in beside},
        "collections": {name: variables[name] for name in beside},
        "optimizer": state.opt_state,
    }


def _with_keys(variables: dict[str, Any]) -> Iterator[str]:
    for name, part in variables.items():
        if any(jnp.issubdtype(a.dtype, jax.dtypes.prng_key) for a in jax.tree.leaves(part)):
            yield name


@jax.jit
def _total(loss_states: Any) -> jax.Array:
    states = jax.tree.leaves(loss_states, is_leaf=kd.metrics.State.isinstance)
    return sum((state.compute() for state in states), jnp.zeros(()))
