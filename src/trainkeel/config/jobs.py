"""From what Hydra composed to a checked `Job`."""

import hashlib
import os
import secrets
import time
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from trainkeel.config.check import check
from trainkeel.config.compose import OVERRIDE, keep_paths_whole, resolve
from trainkeel.config.schema import Config, EvalConfig
from trainkeel.errors import UsageError
from trainkeel.job import Job

PATH_KEYS = ("run.dir", "run.init_from", "data.path", "output", "hydra.run.dir", "hydra.sweep.dir")


def train_arguments(args: list[str]) -> list[str]:
    return keep_paths_whole(_with_one_run_dir(args), PATH_KEYS)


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
    overrides = [arg for arg in hydra.overrides.task if not arg.lstrip("+").startswith("run.dir=")]
    named = config["run"]["dir"] or (hydra.run.dir if hydra.run.dir != "." else None)
    config["run"]["dir"] = _absolute(named or f"runs/{_default_name(overrides)}")
    command = [*program, *_config_flags(hydra), *overrides]
    return Job("train", config, command, _choices(hydra), named_dir=bool(named))


def eval_job(composed: DictConfig, hydra: Any, program: list[str]) -> Job:
    """The run's saved config, with any group chosen anew replaced whole and other keys merged."""
    if not composed.run.dir:
        raise UsageError("Say which run to evaluate: run.dir=DIR")
    folder = Path(_absolute(str(composed.run.dir)))
    if not (folder / "config.yaml").is_file():
        raise UsageError(f"{folder} isn't a run folder: it has no config.yaml. Check run.dir.")
    saved: Any = OmegaConf.load(folder / "config.yaml")
    for group in _choices(hydra):
        saved.pop(group, None)
    saved.cluster.update(processes=1, restarts=0)  # the run's own count may not suit this machine
    if saved.get("evaluator") and saved.evaluator._target_ is None:
        saved.evaluator._target_ = "trainkeel.safety.Evaluator"
    config = resolve(OmegaConf.merge(saved, OmegaConf.to_container(composed)))  # type: ignore[arg-type]
    config["run"]["dir"] = str(folder)
    if check(config, EvalConfig).evaluator.target is None:
        raise UsageError("evaluator=none evaluates nothing. Choose standard or checkpointed.")
    overrides = [arg for arg in hydra.overrides.task if not arg.startswith("++run.dir=")]
    return Job("eval", config, [*program, *overrides], _choices(hydra))


def _with_one_run_dir(args: list[str]) -> list[str]:
    """Hydra would create its own run.dir before the config has been checked."""
    args = [arg.removeprefix("hydra.") if arg.startswith("hydra.run.dir=") else arg for arg in args]
    return list(dict.fromkeys(args)) if sum(a.startswith("run.dir=") for a in args) > 1 else args


def _absolute(path: str) -> str:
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


def _default_name(overrides: list[str]) -> str:
    """New each time, except when Slurm or torchrun starts the same command again."""

    def short(*parts: object) -> str:
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]

    if job := os.environ.get("SLURM_JOB_ID"):
        return f"slurm-{job}-{short(overrides)}"
    if rendezvous := os.environ.get("TORCHELASTIC_RUN_ID"):
        # The id is often just "none", but the agent's log folder is unique and outlasts restarts.
        agent = os.environ.get("TORCHELASTIC_ERROR_FILE", "").split("attempt_")[0]
        return f"torchrun-{short(rendezvous, agent, overrides)}"
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
