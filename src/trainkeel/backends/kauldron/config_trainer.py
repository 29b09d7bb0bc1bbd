"""`backend.config`: the user's own Trainer, trained and evaluated as a run."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from kauldron import kd

from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.backends.kauldron import driver
from trainkeel.backends.kauldron.collector import Collector
from trainkeel.backends.kauldron.config_evaluation import ConfigEvaluation, collector
from trainkeel.backends.kauldron.config_session import ConfigSession, TrainerSetup, adopt
from trainkeel.engine import eval_job, train_job
from trainkeel.engine.session import Session
from trainkeel.engine.training import due
from trainkeel.stats import Loss, Stats, Summary
from trainkeel.task import State


def train(session: Session) -> str:
    run = train_job.prepare(adopt(session), ConfigTraining, ConfigEvaluation)
    return driver.train(run)  # type: ignore[arg-type]


def evaluate(session: Session) -> str:
    return eval_job.evaluate(adopt(session), ConfigEvaluation)


class TrainerTask:
    """Stands where the template's task does."""

    def __init__(self, setup: TrainerSetup) -> None:
        self.init_state = setup.init_state


class ConfigRuntime(JaxRuntime):
    jobs = {"train": train, "eval": evaluate}  # noqa: RUF012

    def init(self, task: Any, model_only: bool = False) -> State:
        return _run_state(task.init_state())

    def train_state(self, state: State, step: int) -> kd.train.TrainState:
        collections = {**state["model"], **state["collections"]}
        return kd.train.TrainState(
            step=kd.sharding.device_put(step, kd.sharding.REPLICATED),
            params=collections.pop("params"),
            collections=collections,
            opt_state=state["optimizer"],
        )

    def non_finite(self, state: State) -> list[str]:
        return super().non_finite({"model": state["model"]})  # some optimizers start from infinity

    def _ordered_devices(self) -> list[jax.Device]:
        return jax.devices()  # as Kauldron's mesh has them


class ConfigTraining(driver.KauldronTraining):
    session: ConfigSession
    runtime: ConfigRuntime
    evaluation: ConfigEvaluation | None
    _latest: tuple[int, dict[str, Any]] = 0, {}  # a step, and its metrics

    @cached_property
    def _collector(self) -> Collector:
        return collector(self.session)

    def trainer(self, **parts: Any) -> kd.train.Trainer:
        parts["checkify_error_categories"] = frozenset()  # `update` raises these
        return self.session.trainer.replace(stop_after_steps=None, **parts)

    def train_state(self) -> kd.train.TrainState:
        return self.runtime.train_state(self.state, self.progress.step)

    def update(self, before: Any, batch: Any, step: int) -> tuple[Any, State, Stats]:
        trainer = self.session.trainer
        logged = step == self.steps or due(step, self.config.train.log_every)
        summarised = bool(trainer.train_summaries) and due(step, trainer.log_summaries_every)
        after, aux = trainer.trainstep.step(
            before,
            batch,
            return_losses=True,  # each step's, to stop at the first that isn't finite
            return_metrics=logged,
            return_summaries=summarised,
            checkify_error_categories=trainer.checkify_error_categories,
        )
        if trainer.checkify_error_categories:
            jax.device_get(aux.error).throw()
        if logged or summarised:
            self._collect(aux, step, summarised)
        stats = {"loss": Loss(_total(aux.loss_states), 1.0)}
        return after, _run_state(after, like=self.state), self.runtime._throttle(stats)

    def evaluation_due(self, step: int) -> bool:
        return bool(self.evaluation and self.evaluation.due(step))

    def evaluate(self) -> None:
        assert self.evaluation
        super().evaluate()
        self._write_summaries(self.progress.step, self.evaluation.summaries)

    def _note_evaluation(self, metrics: dict[str, Any], better: dict[str, str | None]) -> None:
        """Evaluators keep their own times, so the monitored metric may not be among these."""
        metrics = self.progress.metrics | metrics
        asked = self.progress.step == self.steps and "train.monitor" in self.session.given
        if asked or self.config.train.monitor in better:
            super()._note_evaluation(metrics, better)
        else:
            self.progress.metrics, self.progress.evaluation_owed = metrics, False

    def _collect(self, aux: kd.train.AuxiliariesState, step: int, summarised: bool) -> None:
        schedules = self.session.trainer.schedules
        self._collector.write_step_metrics(
            step=step - 1, aux=aux, schedules=schedules, log_summaries=summarised
        )
        values = self._collector.take()
        summaries = {k: v for k, v in values.items() if isinstance(v, Summary)}
        self._write_summaries(step, {f"train/{k}": v for k, v in summaries.items()})
        self._latest = step, {k: v for k, v in values.items() if k not in summaries}

    def _write_summaries(self, step: int, summaries: dict[str, Any]) -> None:
        if summaries:  # they are on the host, and on rank 0 alone
            self.writer.write(step, summaries)

    def _window_values(self) -> dict[str, Any]:
        step, values = self._latest
        loss = self.progress.window["loss"].compute()
        return {"loss": loss} | (values if step == self.progress.step else {})


@jax.jit
def _total(loss_states: Any) -> jax.Array:
    states = jax.tree.leaves(loss_states, is_leaf=kd.metrics.State.isinstance)
    return sum((state.compute() for state in states), jnp.zeros(()))


def _run_state(state: kd.train.TrainState, like: State | None = None) -> State:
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
