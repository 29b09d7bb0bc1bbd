"""The template's task, with its model and optimizer, as a Kauldron Trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from kauldron import kd

from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.backends.kauldron import driver
from trainkeel.engine import train_job
from trainkeel.engine.session import Session
from trainkeel.stats import Stats
from trainkeel.task import State


def train(session: Session) -> str:
    return driver.train(train_job.prepare(session, TaskTraining))  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskStep(kd.train.TrainStep):
    """The task makes the update, so microbatches, precision and custom tasks work as on JAX."""

    task_step: Callable[[State, Any, jax.Array], tuple[State, Stats]]

    def _step(self, state: kd.train.TrainState, batch: Any) -> tuple[Any, kd.train.Context]:
        step = state.step + 1
        after, stats = self.task_step(_task_state(state), batch, step)
        context = kd.train.Context(step=state.step, batch=batch, metric_states=stats)
        return _train_state(after, step), context


class TaskSharding(kd.sharding.ShardingStrategy):
    @property
    def state(self) -> None:
        """The runtime places it, by `cluster.sharding`."""


class TaskRuntime(JaxRuntime):
    jobs = {"train": train}  # noqa: RUF012

    @property
    def joins_steps(self) -> bool:
        return self._chunks is not None

    def trainstep(self) -> TaskStep:
        def task_step(state: State, batch: Any, step: jax.Array) -> tuple[State, Stats]:
            clock = jnp.asarray(self._clock(0)).at[1].set(step.astype(jnp.uint32))
            return self._train_step(state, batch, clock)

        return TaskStep(task_step=task_step, sharding=TaskSharding(batch=self._by_row, aux=None))

    def counter(self, step: int) -> jax.Array:
        return jax.make_array_from_process_local_data(self._replicated, np.asarray(step, np.int32))


class TaskTraining(driver.KauldronTraining):
    runtime: TaskRuntime

    @cached_property
    def _trainstep(self) -> TaskStep:
        return self.runtime.trainstep()

    @property
    def needs_placing(self) -> bool:
        return self.runtime.mesh.size > 1  # on one device, jit's own transfer is much quicker

    def trainer(self, **parts: Any) -> kd.train.Trainer:
        return kd.train.Trainer(
            seed=self.config.seed,
            workdir=self.session.path,
            model=self.task,
            optimizer=None,  # the task has it
            sharding=self._trainstep.sharding,
            **parts,
        )

    def train_state(self) -> kd.train.TrainState:
        return _train_state(self.state, self.runtime.counter(self.progress.step))

    def update(self, before: Any, batch: Any, step: int) -> tuple[Any, State, Stats]:
        if self.runtime.joins_steps:  # Kauldron's state is left behind: its loop only passes it on
            return before, *self.runtime.train_step(self.state, batch, step)
        after, aux = self._trainstep.step(before, batch, return_metrics=True)
        return after, _task_state(after), self.runtime._throttle(aux.metric_states)


def _train_state(state: State, step: jax.Array) -> kd.train.TrainState:
    rest = {name: part for name, part in state.items() if name != "model"}
    return kd.train.TrainState(step=step, params=state["model"], collections={}, opt_state=rest)


def _task_state(state: kd.train.TrainState) -> State:
    return {"model": state.params, **state.opt_state}
