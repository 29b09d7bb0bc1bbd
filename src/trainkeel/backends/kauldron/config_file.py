"""The user's Kauldron config file, reconciled with the job's keys and resolved to its Trainer."""

import copy
import dataclasses
import importlib.util
import inspect
import logging
import os
import re
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import hydra
from absl import flags
from hydra.core.global_hydra import GlobalHydra
from kauldron import kd
from omegaconf import OmegaConf

from trainkeel.base.errors import UsageError, describe, did_you_mean
from trainkeel.base.project import SHIPPED_CONF
from trainkeel.base.secrecy import scrub
from trainkeel.base.tree import KeyPath, children, dotted, leaves
from trainkeel.config.compose import OVERRIDE, default_conf, quote
from trainkeel.config.job import Job
from trainkeel.config.keys import differences, flatten, is_under, lookup
from trainkeel.config.secrets import REFERENCE, holds_secret, reveal, store_secrets
from trainkeel.engine.session import Session

log = logging.getLogger(__name__)

# The file decides these unless they are given. Each sets this part of it.
SHARED = {
    "seed": "seed",
    "train.steps": "num_train_steps",
    "train.batch_size": "train_ds.batch_size",
    "train.log_every": "log_metrics_every",
}
# These have no meaning there. Each has the part of the file to change instead.
REFUSED = {
    "model": "model",
    "task": "train_losses",
    "data": "train_ds",
    "optimizer": "optimizer",
    "schedule": "schedules",
    "train.epochs": "num_train_steps",
    "train.microbatches": "optimizer",
    "train.precision": "model",
    "train.remat": "model",
    "train.clip_norm": "optimizer",
    "train.overfit": "train_ds",
    "evaluator.max_examples": "evals.NAME.num_batches",
    "evaluator.final_sets": "evals.NAME.run",
    "evaluator.predictions": "evals.NAME.summaries",
}
# These parts of the file aren't used. Each has what does its job.
REPLACED = {
    "writer": "the metric_writer and logger groups",
    "checkpointer": "the checkpointer group, which takes its interval and the number to keep",
    "profiler": "train.profile",
    "workdir": "run.dir",
}
# These keys set intervals, logging and placement, so they may change when a run resumes.
MAY_CHANGE = re.compile(
    r"(workdir|num_train_steps|stop_after_steps|log_\w+_every|checkpointer|writer|profiler|setup"
    r"|xm_job|sharding|exporter|evals\.\w+\.(run|writer|save_every))(\.|$)"
)
TARGET_KEYS = ("__qualname__", "__const__")


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    session: Session  # its config says what will really run
    trainer: kd.train.Trainer
    given: set[str]  # the template's keys that someone chose

    def announce(self, note: str) -> None:
        """Tells the user of something that doesn't run as the file has it."""
        if self.session.peers.rank == 0:
            log.info(f"backend.config: {note}")


def resolve(session: Session) -> ConfigFile:
    """Keys that were given go into the file's config, and the file's values into all others."""
    given, values = given_keys(session.job), flatten(session.job.config)
    if session.config.hooks and session.job.kind == "train":
        raise UsageError(
            "backend.config runs no hooks, since its Trainer has its own state and optimizer. "
            "Write a Kauldron evaluator in that file, or leave backend.config out."
        )
    flags.FLAGS.mark_as_parsed()  # Grain reads flags, and Kauldron's own main isn't running

    cfg = load(values["backend.config"])
    notes = [f"cfg.{part} gives way to {what}." for part, what in REPLACED.items() if cfg.get(part)]
    concealed = apply_overrides(cfg, _overrides(cfg, session.job, given))
    cfg.workdir = str(session.path)
    trainer = kd.konfig.resolve(cfg)
    if type(trainer).train is not kd.train.Trainer.train:
        raise UsageError("The run has its own loop. Move your Trainer's train() into a TrainStep.")
    if "cluster.sharding" in given and values["cluster.sharding"] == "fsdp":
        rule = kd.sharding.FSDPSharding(min_size_to_shard_mb=0)
        trainer = trainer.replace(sharding=dataclasses.replace(trainer.sharding, params=rule))

    config = _effective_config(session, trainer, given)
    record = store_secrets(recorded_settings(cfg) | concealed, "record")
    record = {k: scrub(v, "message") if isinstance(v, str) else v for k, v in record.items()}
    if session.job.kind == "eval" and differences(config["backend"].get("record") or {}, record):
        notes.append("it differs from the one that trained this run.")
    config["backend"]["record"] = record
    job = dataclasses.replace(session.job, config=config)
    session = dataclasses.replace(session, job=job, config=session.config.model_validate(config))
    session.check_same_config()
    file = ConfigFile(session, trainer, given)
    for note in notes:
        file.announce(note)
    return file


def _overrides(cfg: Any, job: Job, given: set[str]) -> dict[str, Any]:
    """Returns the values for the file's config, by path: the shared keys, and then backend.cfg."""
    own, shared = flatten(job.config["backend"].get("cfg") or {}), {}
    for key, path in SHARED.items():
        if key in given and path in own and job.kind == "train":
            raise UsageError(f"{key} and backend.cfg.{path} set the same thing. Give only one.")
        if key in given:
            wrapped = path.startswith("train_ds.") and "pipeline" in cfg.train_ds
            shared[path.replace(".", ".pipeline.", wrapped)] = lookup(job.config, key)
    return shared | own


def apply_overrides(cfg: Any, overrides: dict[str, Any]) -> dict[str, str]:
    """Returns each setting that a secret has changed, with the reference to record in its place."""
    concealed = {}
    for path, value in sorted(overrides.items(), key=lambda item: holds_secret(item[1])):
        before = recorded_settings(cfg) if holds_secret(value) else {}
        override(cfg, path, reveal(value))
        if reference := REFERENCE.search(str(value)):
            for key, now in recorded_settings(cfg).items():
                if is_under(key, [path]) or repr(now) != repr(before.get(key)):
                    concealed[key] = reference[0]
    return concealed


def _effective_config(
    session: Session, trainer: kd.train.Trainer, given: set[str]
) -> dict[str, Any]:
    """Returns the job's config, with the values that will really run."""
    if not trainer.num_train_steps:
        raise UsageError("The config has no num_train_steps. Set it there, or set train.steps.")
    config = copy.deepcopy(session.job.config)
    path, args = split(config["backend"]["config"])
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
    from_file = {}
    if isinstance(checkpointer := trainer.checkpointer, kd.ckpts.Checkpointer):
        from_file["checkpointer.every"] = checkpointer.save_interval_steps
        from_file["checkpointer.keep"] = checkpointer.max_to_keep or 2**31
        from_file["checkpointer.keep_every"] = checkpointer.keep_period
    if not trainer.evals:
        config["evaluator"]["_target_"] = None
    elif "eval" not in trainer.evals:
        from_file["train.monitor"] = f"eval/{next(iter(trainer.evals))}/loss"
    for key in from_file.keys() - given:
        group, name = key.split(".")
        config[group][name] = from_file[key]
    return config


def given_keys(job: Job) -> set[str]:
    """Returns the keys that the user chose, and refuses any that is in REFUSED."""
    matches = filter(None, map(OVERRIDE.fullmatch, job.command))
    given = {match["key"] for match in matches}
    if job.kind == "train":
        defaults = _defaults()
        given |= {k for k, v in flatten(job.config).items() if defaults.get(k) != v}
    else:  # the saved config holds what the run used
        given |= {*SHARED, "cluster.sharding"}
    for key, part in REFUSED.items():
        if found := sorted(name for name in given if is_under(name, [key])):
            raise UsageError(
                f"{found[0]} has no effect with backend.config. Change cfg.{part} in that file, "
                f"or override it with +backend.cfg.{part}..."
            )
    return given


def _defaults() -> dict[str, Any]:
    running = GlobalHydra.instance().is_initialized()
    folder, shipped = str(default_conf()), quote(f"file://{SHIPPED_CONF}")
    with nullcontext() if running else hydra.initialize_config_dir(folder, version_base="1.3"):
        composed = hydra.compose("train", ["backend=kauldron", f"hydra.searchpath=[{shipped}]"])
    return flatten(OmegaConf.to_container(composed, resolve=True))  # type: ignore[arg-type]


def split(config: str) -> tuple[Path, str]:
    """`config.py:ARGS` hands ARGS to `get_config`, as on Kauldron's command line."""
    path, colon, args = config.partition(".py:")
    return Path(path + colon[:-1]).expanduser().absolute(), args


def load(config: str) -> kd.konfig.ConfigDict:
    path, args = split(config)
    sys.path += [p for p in (str(path.parent), os.getcwd()) if p not in sys.path]  # for its imports
    spec = importlib.util.spec_from_file_location("kauldron_config", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with kd.konfig.set_lazy_imported_modules(["kauldron.xm", "kauldron.kxm", "xmanager"]):
        spec.loader.exec_module(module)
        if not hasattr(module, "get_config"):
            raise UsageError(f"{path} has no get_config(). Name a Kauldron config file.")
        cfg = kd.konfig.get_config_from_module(module, args)
    if not isinstance(cfg, kd.konfig.ConfigDict):
        raise UsageError(
            f"get_config() in {path} must return a kd.train.Trainer made under konfig.imports(), "
            f"and it returned a {type(cfg).__name__}."
        )
    return cfg


def override(cfg: kd.konfig.ConfigDict, key: str, value: Any) -> None:
    """`key` is a path such as `train_ds.transforms.0.key`."""
    *parents, last = (int(part) if part.isdecimal() else part for part in key.split("."))
    node = cfg
    try:
        for part in parents:
            _check_known(node, part, key)
            node = node[part]
        _check_known(node, last, key, new=True)
        node[last] = value
    except (TypeError, KeyError, IndexError, ValueError) as error:
        raise UsageError(f"Can't set cfg.{key}: {describe(error)}") from None


def recorded_settings(cfg: kd.konfig.ConfigDict) -> dict[str, Any]:
    """Returns the settings that affect results, by path, for a resume to compare."""
    named = {_name(path): leaf for path, leaf in leaves(cfg, _children)}
    return {name: _recorded(leaf) for name, leaf in named.items() if not MAY_CHANGE.match(name)}


def _check_known(node: Any, part: str | int, key: str, new: bool = False) -> None:
    """A config takes any new key, so a misspelt one would be ignored or fail obscurely."""
    if not isinstance(node, Mapping) or isinstance(part, int) or part in node:
        return
    known = {name for name in node if not name.startswith("__")}
    if new and "__qualname__" in node:
        target = hydra.utils.get_object(node["__qualname__"].replace(":", "."))
        parameters = inspect.signature(target).parameters
        if part in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return
        known |= {name for name in parameters if not name.startswith("_")}
    raise UsageError(f"Unknown key backend.cfg.{key}: no {part}. {did_you_mean(part, known)}")


def _children(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return {name: child for name, child in node.items() if name != "__id__"}
    return children(node) or None  # an empty list is recorded as a value


def _name(path: KeyPath) -> str:
    """A node's target is recorded under the name of the node itself."""
    return dotted(path[:-1] if len(path) > 1 and path[-1] in TARGET_KEYS else path)


def _recorded(leaf: Any) -> Any:
    if leaf is None or type(leaf) in (bool, int, float, str):
        return leaf
    return re.sub(r" at 0x[0-9a-f]+", "", repr(leaf))
