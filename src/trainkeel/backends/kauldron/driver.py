"""A run under Kauldron's own loop, `Trainer.train()`.

The loop meets the run at three subclassing points: a pipeline gives the run's batches, a train
step reports each update, and an evaluator, which Kauldron calls between any two updates, logs,
saves and evaluates as on the other backends.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stderr, suppress
from dataclasses import dataclass
from typing import Any

import jax
from etils import etree
from kauldron import kd
from kauldron.train.metric_writer import NoopWriter

from trainkeel.data.batches import Item
from trainkeel.engine.loop import Loop
from trainkeel.engine.session import Session
from trainkeel.engine.stepper import Stepper
from trainkeel.stats import Stats


@dataclass
class KauldronStepper(Stepper):
    """A subclass says which Trainer runs, and how its state and step map to the run's."""

    session: Session

    @property
    def needs_placing(self) -> bool:
        """Whether Kauldron's loop puts each batch on the devices, or a step gets the host's."""
        return True

    def trainer(self, **parts: Any) -> kd.train.Trainer:
        raise NotImplementedError

    def train_state(self) -> kd.train.TrainState:
        """`self.state`, as Kauldron holds it."""
        raise NotImplementedError

    def _add_to_window(self, stats: Stats) -> None:
        self.progress.window = stats  # Kauldron logs one step's values


class KauldronLoop(Loop):
    stepper: KauldronStepper

    def take_steps(self, until: int | None = None) -> None:
        with closing(Driver(self)) as driver:
            driver.drive()


class _Done(Exception):
    """Leaves Kauldron's loop, which would make one update more than `num_train_steps`."""


class Driver:
    def __init__(self, loop: KauldronLoop) -> None:
        self.loop, self.stepper = loop, loop.stepper
        self._items = loop.stepper.batches()
        self._stepped = False
        self._hushed = ExitStack()

    def drive(self) -> None:
        activity = self.stepper.activity
        with suppress(_Done):
            self._read()
            spec = etree.spec_like(self._item.batch)
            size = self.stepper.session.config.train.batch_size
            trainer = self.stepper.trainer(
                num_train_steps=self.stepper.last_step,
                train_ds=RunPipeline(driver=self, batch_size=size, spec=spec),
                trainstep=RunStep(driver=self),
                evals={"between_steps": BetweenSteps(driver=self)},
                writer=NoopWriter(),
                checkpointer=None,
                profiler=None,
            )
            activity.enter("start-up", activity.long_grace)
            # Kauldron's progress bar has no switch, but it keeps the stream that it is made with.
            self._hushed.enter_context(redirect_stderr(open(os.devnull, "w")))  # noqa: SIM115
            trainer.train()

    def batches(self) -> Iterator[Any]:
        while True:
            yield self._item.batch if self.stepper.needs_placing else None

    def step(self, placed: Any) -> None:
        with jax.transfer_guard("allow"):
            self.stepper.step(self._item if placed is None else self._item._replace(batch=placed))
        self._stepped = True

    def between_steps(self) -> None:
        self._hushed.close()
        if self._stepped:  # Kauldron also calls this before the first update
            with jax.transfer_guard("allow"):
                self.loop.after_step(self._item)
                self.loop.evaluate_if_owed()
            self._read()

    def close(self) -> None:
        self._hushed.close()
        self._items.close()

    def _read(self) -> None:
        if self.loop.early_stop() or (item := next(self._items, None)) is None:
            raise _Done
        self._item: Item = item
        self.stepper.activity.enter("step")  # Kauldron now places the batch


@dataclass(frozen=True, kw_only=True, eq=False)
class RunPipeline(kd.data.Pipeline):
    driver: Driver
    spec: Any

    @property
    def element_spec(self) -> Any:
        return self.spec

    def __iter__(self) -> kd.data.iters.Iterator:
        # The run's own checkpoints hold the position.
        return kd.data.iters.NonCheckpointableIterator(source=self, iter=self.driver.batches())


@dataclass(frozen=True, kw_only=True, eq=False)
class RunStep(kd.train.TrainStep):
    driver: Driver

    def init(self, elem_spec: Any, **options: Any) -> kd.train.TrainState:
        """The run has already made or restored it. Kauldron's loop starts from its `step`."""
        return self.driver.stepper.train_state()

    def step(self, state: kd.train.TrainState, batch: Any, **wanted: Any) -> tuple[Any, Any]:
        self.driver.step(batch)
        return state, None  # the stepper has the real state, and Kauldron's loop only passes it on


class BetweenSteps(kd.evals.EvaluatorBase):
    driver: Driver
    run: kd.evals.RunStrategy = kd.evals.EveryNSteps(1)

    def maybe_eval(self, *, step: int, state: kd.train.TrainState) -> None:
        self.driver.between_steps()
