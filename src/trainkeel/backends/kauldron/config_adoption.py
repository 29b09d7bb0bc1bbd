"""Reconciling the user's Kauldron config file with the job's own config."""

import copy
import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from absl import flags
from kauldron import kd

from trainkeel.backends.kauldron import config_file
from trainkeel.backends.kauldron.settings import SHARED, given_keys
from trainkeel.base.errors import UsageError
from trainkeel.base.secrecy import scrub
from trainkeel.config.keys import flatten
from trainkeel.config.secrets import reveal
from trainkeel.engine.session import Session

log = logging.getLogger(__name__)

REPLACED = {
    "writer": "the metric_writer and logger groups",
    "checkpointer": "the checkpointer group, which takes its interval and the number to keep",
    "profiler": "train.profile",
    "workdir": "run.dir",
}


@dataclass(frozen=True)
class ConfigFile:
    session: Session  # its config says what will really run
    trainer: kd.train.Trainer
    given: set[str]  # the template's keys that someone chose

    def say(self, note: str) -> None:
        """For whatever doesn't run as the file has it."""
        if self.session.peers.rank == 0:
            log.info(f"backend.config: {note}")


def adopt(session: Session) -> ConfigFile:
    """Keys that were given go into the file's config, and the file's values into all others."""
    given, values = given_keys(session.job), flatten(session.job.config)
    if session.config.hooks and session.job.kind == "train":
        raise UsageError(
            "backend.config runs no hooks, since its Trainer has its own state and optimizer. "
            "Write a Kauldron evaluator in that file, or leave backend.config out."
        )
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
    record = {k: scrub(v) if isinstance(v, str) else v for k, v in config_file.record(cfg).items()}
    if session.job.kind == "eval" and record != config["backend"].get("record"):
        notes.append("it differs from the one that trained this run.")
    config["backend"]["record"] = record
    job = dataclasses.replace(session.job, config=config)
    session = dataclasses.replace(session, job=job, config=session.config.model_validate(config))
    session.check_same_config()
    adopted = ConfigFile(session, trainer, given)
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
        config_file.override(cfg, path, reveal(value))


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
        theirs["checkpointer.keep_every"] = saver.keep_period
    if not trainer.evals:
        config["evaluator"]["_target_"] = None
    elif "eval" not in trainer.evals:
        theirs["train.monitor"] = f"eval/{next(iter(trainer.evals))}/loss"
    for key in theirs.keys() - given:
        group, name = key.split(".")
        config[group][name] = theirs[key]
    return config
