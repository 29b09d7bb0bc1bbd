"""A run under Kauldron's own loop, `Trainer.train()`.

The loop meets the run at three subclassing points: a pipeline gives the run's batches, a train
step reports each update, and an evaluator, which Kauldron calls between any two updates, logs,
saves and evaluates as on the other backends.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext, redirect_stderr
from dataclasses import dataclass
from typing import Any

import jax
from etils import etree
from kauldron import kd
from kauldron.train.metric_writer import NoopWriter

from trainkeel.base.errors import Stopped
from trainkeel.data.batches import Item
from trainkeel.engine import loop, train_job
from trainkeel.engine.training import Training
from trainkeel.stats import Stats
from trainkeel.task import State


class KauldronTraining(Training):
    """A subclass says which Trainer runs, and how its state and step map to the run's."""

    @property
    def needs_placing(self) -> bool:
        """Whether Kauldron's loop puts each batch on the devices, or `update` gets the host's."""
        return True

    def trainer(self, **parts: Any) -> kd.train.Trainer:
        raise NotImplementedError

    def train_state(self) -> kd.train.TrainState:
        """`self.state`, as Kauldron holds it."""
        raise NotImplementedError

    def update(
        self, before: kd.train.TrainState, batch: Any, step: int
    ) -> tuple[kd.train.TrainState, State, Stats]:
        """One update: the state after it, in Kauldron's form and in the run's, and its stats."""
        raise NotImplementedError

    def _add_to_window(self, stats: Stats) -> None:
        self.progress.window = stats  # Kauldron logs one step's values


def train(run: KauldronTraining | None) -> str:
    if run is None:
        return "finished"
    trace = run.session.path / "profile"
    with run.runtime.profiling(trace) if run.config.train.profile else nullcontext():
        status = _train(run)
    train_job.close(run, status)
    return status


def _train(run: KauldronTraining) -> str:
    try:
        if run.progress.evaluation_owed:
            run.evaluate()
        with closing(Driver(run)) as driver:
            driver.drive()
        loop.finish(run)
    except Stopped:
        run.save()
        return "preempted"
    return "finished"


class _Done(Exception):
    """Leaves Kauldron's loop, which would make one update more than `num_train_steps`."""


class Driver:
    def __init__(self, run: KauldronTraining) -> None:
        self.run, self._items = run, run.batches()
        self._item: Item | None = None  # read, and not yet trained on
        self._hushed = ExitStack()

    def drive(self) -> None:
        run = self.run
        try:
            self._read()
            assert self._item
            trainer = run.trainer(
                num_train_steps=run.steps,
                train_ds=RunPipeline(
                    driver=self,
                    batch_size=run.config.train.batch_size,
                    spec=etree.spec_like(self._item.batch),
                ),
                trainstep=RunStep(driver=self),
                evals={"between_steps": BetweenSteps(driver=self)},
                writer=NoopWriter(),
                checkpointer=None,
                profiler=None,
            )
            run.activity.enter("start-up", run.activity.long_grace)
            # Kauldron's progress bar has no switch, but it keeps the stream that it is made with.
            self._hushed.enter_context(redirect_stderr(open(os.devnull, "w")))  # noqa: SIM115
            trainer.train()
        except _Done:
            pass

    def batches(self) -> Iterator[Any]:
        while True:
            assert self._item
            yield self._item.batch if self.run.needs_placing else None

    def step(self, state: kd.train.TrainState, placed: Any) -> kd.train.TrainState:
        def update(_: State, batch: Any, step: int) -> tuple[State, Stats]:
            nonlocal state
            began = time.monotonic()
            state, own, stats = self.run.update(state, batch if placed is None else placed, step)
            self.run.runtime.seconds_waiting_for_ranks += time.monotonic() - began
            return own, stats

        assert self._item
        with jax.transfer_guard("allow"):
            self.run.train_step(self._item, update)
        self._item = None
        return state

    def between_steps(self) -> None:
        if self._item:  # before this attempt's first update
            self._hushed.close()
            return
        with jax.transfer_guard("allow"):
            loop.after_step(self.run)
        self._read()

    def close(self) -> None:
        self._hushed.close()
        self._items.close()  # type: ignore[attr-defined]

    def _read(self) -> None:
        self._item = None if self.run.out_of_patience else next(self._items, None)
        if self._item is None:
            raise _Done
        self.run.activity.enter("step")  # Kauldron now places the batch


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
        return self.driver.run.train_state()

    def step(self, state: kd.train.TrainState, batch: Any, **wanted: Any) -> tuple[Any, Any]:
        return self.driver.step(state, batch), None


class BetweenSteps(kd.evals.EvaluatorBase):
    driver: Driver
    run: kd.evals.RunStrategy = kd.evals.EveryNSteps(1)

    def maybe_eval(self, *, step: int, state: kd.train.TrainState) -> None:
        self.driver.between_steps()
