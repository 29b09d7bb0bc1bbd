"""Builds a job's parts from its config. A backend that has other parts subclasses `Parts`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.base.errors import UsageError
from trainkeel.base.rng import seed_for_building
from trainkeel.cluster.collective import assert_same, rank_zero_call
from trainkeel.cluster.signals import Agreement
from trainkeel.config.build import build, factory
from trainkeel.config.groups import Groups
from trainkeel.data.batches import Layout
from trainkeel.data.cache import fingerprinted_files
from trainkeel.data.feed import ResidentFeed, TrainFeed, count_steps
from trainkeel.data.inspection import data_record, inspect_data
from trainkeel.data.opening import FirstExamples, open_data
from trainkeel.data.source import Data, DataSpec
from trainkeel.data.stream import Stream
from trainkeel.engine.evaluation import Evaluation, identity
from trainkeel.engine.multi_step import MultiStepTrainer
from trainkeel.engine.progress import Progress
from trainkeel.engine.session import Session
from trainkeel.engine.trainer import Trainer
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import read_setup
from trainkeel.safety.evaluator import EvalContext
from trainkeel.safety.metric_writer import PlainMetricWriter
from trainkeel.safety.readiness import NoReadiness
from trainkeel.schedules import Schedule
from trainkeel.task import Setup, Task, check_arguments, named_arguments


@dataclass(frozen=True)
class Inputs:
    data: Data
    spec: DataSpec
    record: dict[str, Any]  # the contents of data.json
    microbatches: int
    folder: Path  # where the record's files are


class Parts:
    """No method writes to the run folder."""

    can_go_back = True  # to look for the cause of a NaN
    groups: Groups | None = None  # from `setup` on

    def __init__(self, session: Session) -> None:
        self.session, self.config = session, session.config
        self.runtime, self.peers = session.runtime, session.peers
        if self.config.train.slices and not self.runtime.slices:
            raise UsageError("This backend has no train.slices. Set it to null.")

    def data(self, derived: dict[str, Any] | None = None, previous: Any = None) -> Data:
        """What a run has derived from its data comes as `previous` if it is to train on."""
        node = self.config.data.model_dump(by_alias=True, exclude_unset=True)
        on_failure, seed = self.session.on_failure, self.config.seed
        offered = {"previous": previous, "final_sets": list(self.config.evaluator.final_sets)}
        # A slice must be padded to the same length, whichever rank has it.
        as_one = self.runtime.global_batches or bool(self.runtime.slices)
        data = open_data(node, derived, self.peers, on_failure, seed, as_one, **offered)
        if data.train is None:
            raise UsageError("The data has no train set. Check what data._target_ returns.")
        if any(isinstance(source, Stream) and source.divided for source in data.sets.values()):
            if self.runtime.slices:
                raise UsageError(
                    "The ranks divide a stream among themselves, so with train.slices a batch "
                    "would depend on their number. Give every rank the same stream."
                )
            self.readiness().require_agreement()
        return data

    def inputs(self, microbatches: int, run: Path) -> Inputs:
        """Opens the data for training, as the run in that folder has read it so far, if any."""
        setup = rank_zero_call(self.peers, "reading the run", lambda: read_setup(run))
        data = self.data(previous=setup[1]["derived"] if setup else None)
        if self.config.train.overfit:
            batch = FirstExamples(data.train, self.config.train.batch_size)
            data = replace(data, train=batch, eval=batch, evals={})
        record = data_record(data, spec := inspect_data(data))
        assert_same(self.peers, "the data", record)
        folder, record["files"] = fingerprinted_files()
        return Inputs(data, spec, record, microbatches, folder)

    def trainer(
        self, inputs: Inputs, checkpoints: Checkpoints | None, progress: Progress
    ) -> Trainer:
        kind = MultiStepTrainer if self.config.train.data_on_device else Trainer
        return kind(self, inputs, checkpoints, progress)

    def steps(self, data: Data, progress: Progress) -> int:
        """The run's last step, as seen from the point that it has reached."""
        train = self.config.train
        if train.epochs is None:
            return train.steps or 0
        return count_steps(
            data.train, train.epochs, train.batch_size, progress.step, progress.position
        )

    def setup(self, spec: DataSpec, steps: int, microbatches: int = 1) -> Setup:
        config, schedule, now = self.config, self.schedule(steps), self.session.activity
        self.runtime.check_batch({name: np.empty(0, dtype) for name, dtype in spec.dtypes.items()})
        self.groups = Groups(config.optimizer, num_classes=spec.num_classes)
        return Setup(
            data=spec,
            model=self._model(spec),
            optimizer=self.runtime.optimizer(self.groups, schedule),
            schedule=schedule,
            microbatches=microbatches,
            precision=config.train.precision,
            clip_norm=config.train.clip_norm,
            sharding=config.cluster.sharding,
            compile=self.runtime.compiles,
            lr_scale=self.runtime.lr_scale,
            is_logged=lambda: now.step % config.train.log_every == 0 or now.step == steps,
            shard_size=config.cluster.shard_size,
            remat=config.train.remat,
            slices=config.train.slices,
        )

    def _model(self, spec: DataSpec) -> Callable[..., Any]:
        """The data fills in what the config leaves open."""
        own = self.config.model.model_extra or {}
        classes = own.get("num_classes")
        if isinstance(classes, int) and classes < (spec.num_classes or 0):
            raise UsageError(
                f"model.num_classes={classes} is too few for the data's {spec.num_classes} "
                "classes. Leave it out, and it follows the data."
            )
        known = {"input_shape": spec.input_shape, "num_classes": spec.num_classes}
        offered = {name: value for name, value in known.items() if own.get(name) is None}
        return factory("model", self.config.model, **offered)

    def schedule(self, steps: int) -> Schedule:
        node = self.config.schedule.model_dump(by_alias=True, exclude_unset=True)
        if node.get("steps") not in (None, steps) and self.session.job.kind == "train":
            raise UsageError(
                "schedule.steps is the length of the run. Set train.steps or train.epochs instead."
            )
        return build("schedule", node, steps=node.get("steps") or steps)

    def task(self, setup: Setup) -> Task:
        seed_for_building(self.config.seed, "task")  # and the hooks, which are built next
        task = build("task", self.config.task, setup=setup)
        check_arguments(task)
        if getattr(task, "coupled_rows", False) and setup.microbatches > 1:
            raise UsageError(
                "This task declares coupled_rows, so microbatches would change its loss. "
                "Set train.microbatches=1, and lower train.batch_size if memory is short."
            )
        if getattr(task, "coupled_rows", False) and (self.runtime.slices or 1) > 1:
            raise UsageError(
                "This task declares coupled_rows, so slices would change its loss. "
                "Set train.slices=null."
            )
        if self.runtime.slices and "index" in named_arguments(task.train_step, 2):
            raise UsageError(
                "With train.slices, name index in the loss function, not in train_step."
            )
        return task

    def readiness(self) -> NoReadiness:
        node = self.config.data_readiness
        return build("data_readiness", node, peers=self.peers, stop=self.session.stop)

    def feed(self, data: Data, position: Any, microbatches: int) -> TrainFeed:
        peers, slices = self.peers, self.runtime.slices
        division = peers.data.rank, peers.data.size, self.runtime.parts * microbatches
        layout = Layout(
            self.config.train.batch_size, *division, slices or microbatches, bool(slices)
        )
        kind = ResidentFeed if self.config.train.data_on_device else TrainFeed
        return kind(data, layout, self.config.seed, peers, position, self.config.train.epochs)

    def writer(self) -> PlainMetricWriter:
        node, path = self.config.metric_writer, self.session.path / "metrics.jsonl"
        loggers = [build(f"logger.{name}", logger) for name, logger in self.config.logger.items()]
        return build("metric_writer", node, peers=self.peers, loggers=loggers, path=path)

    def checkpoints(self, folder: Path) -> Checkpoints | None:
        config = self.config.checkpointer
        if config.store is None:
            return None
        store = build("checkpointer.store", config.store)
        return Checkpoints(folder, store, self.peers, config.keep, config.keep_every or 0)

    def eval_context(self, num_classes: int | None) -> EvalContext:
        agreement = Agreement(self.peers, self.session.stop)
        return EvalContext(self.session.activity, lambda: agreement.poll().stop, num_classes)

    def evaluation(self, data: Data, num_classes: int | None) -> Evaluation:
        if not data.eval_sets:
            raise UsageError("The data has no eval set. Give it one, or set evaluator=none.")
        config, session, offset = (
            self.config,
            self.session,
            (data.derived or {}).get("label_offset"),
        )
        ours = {"every", "predictions", "final_sets"}
        evaluator = build(
            "evaluator",
            config.evaluator.model_dump(by_alias=True, exclude=ours, exclude_none=True),
            peers=self.peers,
            folder=session.path / "evals",
            devices=self.runtime.parts,
            readiness=self.readiness(),
            surroundings=replace(
                self.eval_context(num_classes), class_names=data.class_names, label_offset=offset
            ),
        )
        if self.runtime.slices:
            evaluator.layout = replace(evaluator.layout, sliced=True)
        key = identity(session.job.config)
        whole = Evaluation(config, self.runtime, session.activity, evaluator, data.eval_sets, key)
        return whole.for_training() if session.job.kind == "train" else whole
