"""`backend.config`: the user's own Trainer, trained and evaluated as a run."""

from typing import Any

import jax

from trainkeel.backends.jax.runtime import JaxRuntime
from trainkeel.backends.kauldron.config_adoption import adopt
from trainkeel.backends.kauldron.config_parts import ConfigParts, TrainerSetup
from trainkeel.backends.kauldron.config_stepper import run_state
from trainkeel.engine import eval_job, train_job
from trainkeel.engine.session import Session
from trainkeel.task import State


def train(session: Session) -> str:
    file = adopt(session)
    return train_job.train(file.session, ConfigParts(file))


def evaluate(session: Session) -> str:
    file = adopt(session)
    return eval_job.evaluate(file.session, ConfigParts(file))


class TrainerTask:
    """Stands where the template's task does."""

    def __init__(self, setup: TrainerSetup) -> None:
        self.init_state = setup.init_state


class ConfigRuntime(JaxRuntime):
    jobs = {"train": train, "eval": evaluate}  # noqa: RUF012

    def init(self, task: Any, model_only: bool = False) -> State:
        return run_state(task.init_state())

    def non_finite(self, state: State) -> list[str]:
        return super().non_finite({"model": state["model"]})  # some optimizers start from infinity

    def _ordered_devices(self) -> list[jax.Device]:
        return jax.devices()  # as Kauldron's mesh has them
