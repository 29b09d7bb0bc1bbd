"""A session whose model, data and optimizer come from the user's Kauldron config."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from absl import flags
from kauldron import kd

from trainkeel.backends.jax.runtime import named
from trainkeel.backends.kauldron import config_file
from trainkeel.backends.kauldron.cursor import Cursor
from trainkeel.backends.kauldron.pipeline import NOT_THE_SAME, unwrapped
from trainkeel.backends.kauldron.settings import SHARED, given_keys
from trainkeel.base import faults
from trainkeel.base.errors import RunError, UsageError
from trainkeel.config.keys import flatten
from trainkeel.data.batches import Item
from trainkeel.data.source import ArraySource, Data, DataSpec
from trainkeel.engine.session import Session
from trainkeel.engine.training import due
from trainkeel.schedules import Constant

log = logging.getLogger(__name__)

REPLACED = {
    "writer": "the metric_writer and logger groups",
    "checkpointer": "the checkpointer group, which takes its interval and the number to keep",
    "profiler": "train.profile",
    "workdir": "run.dir",
}


@dataclass(frozen=True)
class TrainerSetup:
    init_state: Callable[[], kd.train.TrainState]
    schedule: Constant  # holds only the length: a change to their schedules shows in the record


@dataclass(kw_only=True)
class ConfigSession(Session):
    trainer: kd.train.Trainer
    given: set[str]
    resumes: bool = False

    def say(self, note: str) -> None:
        """For whatever doesn't run as the file has it."""
        if self.peers.rank == 0:
            log.info(f"backend.config: {note}")

    def build_data(self, derived: dict[str, Any] | None = None) -> Data:
        """A pipeline has no length or index, so the run records only the form of an example."""
        specs = named({"batch": self.trainer.train_ds.element_spec}).items()
        shapes = {name: [1, *(size or 1 for size in spec.shape[1:])] for name, spec in specs}
        example = {name: np.zeros(shapes[name], spec.dtype) for name, spec in specs}
        return Data(ArraySource(example), eval=None)

    def build_setup(self, spec: DataSpec, steps: int) -> Any:
        return TrainerSetup(self._init_state, Constant(steps))

    def build_feed(self, data: Data, position: Any) -> Any:
        self.resumes = bool(position)
        return PipelineFeed(self, position)

    def _init_state(self) -> kd.train.TrainState:
        """An evaluator may read the optimizer's state, for an EMA, so eval.py restores that too."""
        evaluates = self.job.kind == "eval"
        state = self.trainer.init_state(
            skip_transforms=self.resumes or evaluates,
            skip_optimizer=evaluates and self.config.checkpointer.store is None,
        )
        if int(state.step):
            raise UsageError("cfg.init_transform sets the step, but a new run starts from step 0.")
        return state


class PipelineFeed:
    """As `TrainFeed`. A saved position is each rank's mark."""

    def __init__(self, session: ConfigSession, saved: Any) -> None:
        self._session, self._peers, self._saved = session, session.peers, saved
        if saved and len(saved) != self._peers.size:
            raise UsageError(
                f"A Kauldron pipeline divides its data by process, and this run had {len(saved)}. "
                "Continue with as many, or start a new run with run.init_from."
            )
        pipeline = unwrapped(session.trainer.train_ds)
        self._cursor = Cursor(pipeline)
        self.position = self._cursor.mark(thorough=False)
        if not self._cursor.seeks:
            session.say(
                f"train_ds, a {type(pipeline).__name__}, doesn't save its position. A resume reads "
                "it again up to that step, and is exact only if it gives the same batches."
            )

    def items(self, steps: range) -> Iterator[Item]:
        if steps and self._saved and not self._cursor.seek(self._saved[self._peers.rank]):
            log.warning(NOT_THE_SAME)
        for step in steps:
            faults.trip("read", step)
            if (batch := next(self._cursor, None)) is None:
                raise RunError(
                    f"train_ds ran out after {step - 1} batches. Raise its num_epochs, or lower "
                    "train.steps."
                )
            yield Item(batch, self._cursor.mark(due(step, self._session.config.checkpointer.every)))

    def position_to_save(self) -> Any:
        return self._peers.collect("the position in train_ds", self.position.pack())


def adopt(session: Session) -> ConfigSession:
    """Keys that were given go into the file's config, and the file's values into all others."""
    given, values = given_keys(session.job), flatten(session.job.config)
    tf.config.set_visible_devices([], "GPU")  # or TensorFlow takes its memory
    flags.FLAGS.mark_as_parsed()  # Grain reads flags, and Kauldron's own main isn't running

    cfg = config_file.load(values["backend.config"])
    notes = [f"cfg.{part} gives way to {what}." for part, what in REPLACED.items() if cfg.get(part)]
    _override(cfg, session, given, values)
    cfg.workdir = str(session.path)
    trainer = kd.konfig.resolve(cfg)
    if "cluster.sharding" in given and values["cluster.sharding"] == "fsdp":
        rule = kd.sharding.FSDPSharding(min_size_to_shard_mb=0)
        trainer = trainer.replace(sharding=dataclasses.replace(trainer.sharding, params=rule))

    config = _as_run(session, trainer, given)
    record = config_file.record(cfg)
    if session.job.kind == "eval" and record != config["backend"].get("record"):
        notes.append("it differs from the one that trained this run.")
    config["backend"]["record"] = record
    job = dataclasses.replace(session.job, config=config)
    session = dataclasses.replace(session, job=job, config=session.config.model_validate(config))
    adopted = ConfigSession(**vars(session), trainer=trainer, given=given)
    adopted.check_same_config()
    for note in notes:
        adopted.say(note)
    return adopted


def _override(cfg: Any, session: Session, given: set[str], values: dict[str, Any]) -> None:
    own = flatten(session.job.config["backend"].get("cfg") or {})
    for key, path in SHARED.items():
        if key in given and path in own and session.job.kind == "train":
            raise UsageError(f"{key} and backend.cfg.{path} set the same thing. Give only one.")
        if key in given:
            wrapped = path.startswith("train_ds.") and "pipeline" in cfg.train_ds
            config_file.override(cfg, path.replace(".", ".pipeline.", wrapped), values[key])
    for path, value in own.items():
        config_file.override(cfg, path, value)


def _as_run(session: Session, trainer: kd.train.Trainer, given: set[str]) -> dict[str, Any]:
    """The config, saying what will really run."""
    if not trainer.num_train_steps:
        raise UsageError("The config has no num_train_steps. Set it there, or set train.steps.")
    config = copy.deepcopy(session.job.config)
    path, args = config_file.split(config["backend"]["config"])
    config["backend"]["config"] = f"{path}:{args}".removesuffix(":")
    for group in ("model", "data", "optimizer", "schedule"):
        config[group] = {"_target_": "see backend.record"}
    config["optimizer"]["lr"] = 0.0
    config["task"] = {"_target_": "trainkeel.backends.kauldron.config_trainer.TrainerTask"}

    limit = None if "train.steps" in given else trainer.stop_after_steps
    config["seed"] = trainer.seed
    config["train"]["steps"] = min(trainer.num_train_steps, limit or trainer.num_train_steps)
    config["train"]["log_every"] = trainer.log_metrics_every
    config["train"]["batch_size"] = trainer.train_ds.batch_size or config["train"]["batch_size"]
    theirs = {}
    if isinstance(saver := trainer.checkpointer, kd.ckpts.Checkpointer):
        theirs["checkpointer.every"] = saver.save_interval_steps
        theirs["checkpointer.keep"] = saver.max_to_keep or 2**31
    if not trainer.evals:
        config["evaluator"]["_target_"] = None
    elif "eval" not in trainer.evals:
        theirs["train.monitor"] = f"eval/{next(iter(trainer.evals))}/loss"
    for key in theirs.keys() - given:
        group, name = key.split(".")
        config[group][name] = theirs[key]
    return config
