"""From what Hydra composed to a checked `Job`."""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from trainkeel.base.errors import UsageError
from trainkeel.config.check import check, refuse_credentials
from trainkeel.config.compose import OVERRIDE, keep_paths_whole, resolve
from trainkeel.config.job import Job
from trainkeel.config.schema import Config, EvalConfig


def arguments(kind: str, args: list[str], conf: Path) -> list[str]:
    return train_arguments(args) if kind == "train" else eval_arguments(args, conf)


def make_job(kind: str, composed: DictConfig, hydra: Any, program: list[str]) -> Job:
    return (train_job if kind == "train" else eval_job)(composed, hydra, program)


def check_single(hydra: Any) -> None:
    """Refuses to run here, as one job, what was meant for a sweep."""
    if hydra.mode.name == "MULTIRUN":
        raise UsageError(f"To sweep, add hydra_settings to {hydra.job.config_name}'s defaults.")
    for arg in hydra.overrides.hydra:
        if arg.startswith("hydra/launcher=") and arg != "hydra/launcher=basic":
            raise UsageError(f"Hydra uses {arg} only with -m. Add -m, even for one job.")


def train_arguments(args: list[str]) -> list[str]:
    return keep_paths_whole(_with_one_run_dir(args))


def eval_arguments(args: list[str], conf: Path) -> list[str]:
    """Lets any key through Hydra: which keys exist depends on the run's saved config."""

    def let_through(arg: str) -> str:
        match = OVERRIDE.fullmatch(arg)
        if not match or match["key"].startswith("hydra") or (conf / match["key"]).is_dir():
            return arg
        return arg if "~" in match["prefix"] else f"++{arg.lstrip('+')}"

    return [let_through(arg) for arg in train_arguments(args)]


def train_job(composed: DictConfig, hydra: Any, program: list[str]) -> Job:
    config = resolve(composed)
    check(config, Config)
    overrides = without(hydra.overrides.task, "run.dir")
    named = config["run"]["dir"] or (hydra.run.dir if hydra.run.dir != "." else None)
    config["run"]["dir"] = local_path(named or f"runs/{default_name(overrides)}")
    command = [*program, *_config_flags(hydra), *overrides]
    return Job("train", config, command, _choices(hydra), named_dir=bool(named))


def eval_job(composed: DictConfig, hydra: Any, program: list[str]) -> Job:
    """The run's saved config, with any group chosen anew replaced whole and other keys merged."""
    folder = _run_to_evaluate(composed.run.dir, composed.run.get("remote"))
    if not (folder / "config.yaml").is_file():
        raise UsageError(f"{folder} isn't a run folder: it has no config.yaml. Check run.dir.")
    saved: Any = OmegaConf.load(folder / "config.yaml")
    for group in _choices(hydra):
        saved.pop(group, None)
    saved.cluster.update(processes=1, restarts=0)  # the run's own count may not suit this machine
    saved.train.time_limit = None
    if saved.get("evaluator") and saved.evaluator._target_ is None:
        saved.evaluator._target_ = "trainkeel.safety.Evaluator"
    config = resolve(OmegaConf.merge(saved, OmegaConf.to_container(composed)))  # type: ignore[arg-type]
    config["run"]["dir"] = str(folder)
    if check(config, EvalConfig).evaluator.target is None:
        raise UsageError("evaluator=none evaluates nothing. Choose standard or checkpointed.")
    overrides = without(hydra.overrides.task, "run.dir")
    return Job("eval", config, [*program, *overrides], _choices(hydra))


def without(args: Iterable[str], key: str) -> list[str]:
    return [arg for arg in args if not arg.lstrip("+").startswith(f"{key}=")]


def _run_to_evaluate(named: object, url: str | None) -> Path:
    """With run.remote, a folder that has no run yet gets the remote run's records."""
    if not url:
        if not named:
            raise UsageError("Say which run to evaluate: run.dir=DIR, or run.remote=URL")
        return Path(local_path(str(named)))
    from trainkeel.data.cache import cache_dir
    from trainkeel.remote.records import fetch_records

    refuse_credentials(url)
    cached = cache_dir() / "remote" / short_hash(url.rstrip("/"))
    folder = Path(local_path(str(named or cached)))
    if not named or not any(folder.glob("[!.]*")):
        fetch_records(url, folder)
    return folder


def _with_one_run_dir(args: list[str]) -> list[str]:
    """Hydra would create its own run.dir before the config has been checked."""
    given = {match["key"]: match["value"] for arg in args if (match := OVERRIDE.fullmatch(arg))}
    if "hydra.run.dir" not in given:
        return args
    alias, own = given["hydra.run.dir"], given.get("run.dir", given["hydra.run.dir"])
    if local_path(alias.strip("'\"")) != local_path(own.strip("'\"")):
        raise UsageError(f"run.dir={own} and hydra.run.dir={alias} mean the same. Give only one.")
    return [re.sub(r"^\+*hydra\.(?=run\.dir=)", "", arg) for arg in args]


def local_path(path: str) -> str:
    if "://" in path:
        raise UsageError(f"run.dir must be a local folder. For {path}, use run.remote.")
    return os.path.abspath(os.path.expanduser(path))


def _choices(hydra: Any) -> dict[str, Any]:
    chosen: Any = OmegaConf.to_container(hydra.runtime.choices)
    return {group: option for group, option in chosen.items() if option and "hydra" not in group}


def _config_flags(hydra: Any) -> list[str]:
    extra = [s.path for s in hydra.runtime.config_sources if s.provider == "command-line"]
    flags = [f"--config-dir={path}" for path in extra]
    if hydra.job.config_name != "train":
        flags.append(f"--config-name={hydra.job.config_name}")
    return flags


def default_name(overrides: list[str]) -> str:
    """New each time, except when Slurm or torchrun starts the same command again."""
    if job := os.environ.get("SLURM_JOB_ID"):
        return f"slurm-{job}-{short_hash(overrides)}"
    if rendezvous := os.environ.get("TORCHELASTIC_RUN_ID"):
        # The id is often just "none", but the agent's log folder is unique and outlasts restarts.
        agent = os.environ.get("TORCHELASTIC_ERROR_FILE", "").split("attempt_")[0]
        return f"torchrun-{short_hash(rendezvous, agent, overrides)}"
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
