"""From what Hydra composed to a checked `Job`, with the command that would start it again."""

import hashlib
import os
import re
import secrets
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkeel.base.errors import UsageError
from trainkeel.base.project import conf_folders
from trainkeel.config import paths
from trainkeel.config.build import escape
from trainkeel.config.check import (
    check,
    refuse_credentials,
    refuse_training_keys,
    unused_key_warnings,
)
from trainkeel.config.compose import (
    CONFIG_NAMES,
    OVERRIDE,
    quote_paths,
    resolve,
    store_typed_secrets,
    write_value,
)
from trainkeel.config.job import Job
from trainkeel.config.keys import flatten, is_under, lookup
from trainkeel.config.schema import BY_KIND, Config
from trainkeel.config.secrets import holds_secret, names_a_secret


def make_job(kind: str, composed: DictConfig, hydra: Any, program: list[str]) -> Job:
    if CONFIG_NAMES[kind] != "train":
        job = eval_job(kind, composed, hydra, program)
    else:
        job, given = train_job(composed, hydra, program), by_key(as_typed(hydra.overrides.task))
        for note in unused_key_warnings(job.config, given, launched=_placement().size > 1):
            _warn(note)
    if kind == "batch":  # one process reads all of it, on the host
        job.config["cluster"] |= {"processes": 1, "shard_size": None, "restarts": 0}
        job.config["train"]["data_on_device"] = False
        job = replace(job, kind="batch")
    _check_processes(job.config)
    return replace(job, files=_option_files(hydra))


def check_single(hydra: Any) -> None:
    """Refuses to run here, as one job, what was meant for a sweep."""
    if hydra.mode.name == "MULTIRUN":
        raise UsageError(f"To sweep, add hydra_settings to {hydra.job.config_name}'s defaults.")
    for arg in as_typed(hydra.overrides.hydra):
        if arg.startswith("hydra/launcher=") and arg != "hydra/launcher=basic":
            raise UsageError(f"Hydra uses {arg} only with -m. Add -m, even for one job.")
    for key in by_key(as_typed(hydra.overrides.task)):
        if key.startswith("sweep."):
            raise UsageError(f"{key} is for a sweep. Add -m, or leave it out for a single run.")


def train_arguments(args: list[str]) -> list[str]:
    return store_typed_secrets(quote_paths(_with_one_run_dir(args)))


def arguments(kind: str, args: list[str], conf: Path) -> list[str]:
    """Lets keys through Hydra that conf/ may lack: an evaluation's, and in a fork, a sweep's."""

    def let_through(arg: str) -> str:
        match = OVERRIDE.fullmatch(arg)
        is_group = match and any((f / match["key"]).is_dir() for f in conf_folders(conf))
        if not match or match["key"].startswith("hydra") or is_group:
            return arg
        return arg if "~" in match["prefix"] else f"++{arg.lstrip('+')}"

    start = "sweep." if CONFIG_NAMES[kind] == "train" else ""
    return [let_through(arg) if arg.startswith(start) else arg for arg in train_arguments(args)]


def train_job(composed: DictConfig, hydra: Any, program: list[str]) -> Job:
    _refuse_misplaced(composed, hydra)
    given = resolve(composed)
    refuse_secret_folder(hydra.run, "hydra.run.dir")
    check(given, Config)
    given.pop("sweep", None)
    named = given["run"]["dir"] or (hydra.run.dir if hydra.run.dir != "." else None)
    overrides = without_key(resolved_overrides(hydra.overrides.task, composed), "run.dir")
    given["run"]["dir"] = local_path(named or f"runs/{default_name(overrides)}")
    config = paths.anchor_for_training(given, saved_config(Path(given["run"]["dir"])))
    _warn_of_ambiguous_paths(given, config)
    command = [*program, *_config_flags(hydra), *_command_overrides(hydra, given, config)]
    return Job("train", config, command, _choices(hydra), named_dir=bool(named))


def eval_job(kind: Any, composed: DictConfig, hydra: Any, program: list[str]) -> Job:
    """The run's saved config, with any group chosen anew replaced whole and other keys merged."""
    if kind == "predict" and not (composed.get("input") and composed.output):
        raise UsageError("Say what to predict and where to write it: input=PATH output=FILE")
    follow = composed.get("follow") is True
    if follow and (kind, composed.checkpoint) != ("eval", "last"):
        raise UsageError("follow=true is for eval.py, and scores every checkpoint. Name none.")
    folder = _run_to_evaluate(composed, follow)
    if not (folder / "config.yaml").is_file():
        raise UsageError(f"{folder} isn't a run folder: it has no config.yaml. Check run.dir.")
    trained = saved_config(folder)
    if not trained:
        raise UsageError(f"{folder}/config.yaml is damaged. Put it back from a copy.")
    saved: Any = OmegaConf.create(escape(paths.after_a_move(trained)))
    for group in _choices(hydra):
        saved.pop(group, None)
    # The run's own counts may not suit this machine.
    saved.cluster.update(processes=1, shard_size=None, restarts=0)
    if saved.cluster.get("device") == "gpu":
        saved.cluster.device = "auto"
    saved.train.time_limit = None
    typed = by_key(as_typed(hydra.overrides.task))
    if follow:  # it reads the remote only if given one, and has trackers of its own
        saved.run.remote = None
        typed = {key: value for key, value in typed.items() if not is_under(key, ["logger"])}
    if saved.get("evaluator") and saved.evaluator._target_ is None:
        saved.evaluator._target_ = "trainkeel.safety.Evaluator"
    if saved.get("evaluator") and kind == "predict":  # every row, and with its progress saved
        saved.evaluator.update(_target_="trainkeel.safety.CheckpointedEvaluator", max_examples=None)
    new: Any = OmegaConf.to_container(composed)
    given = resolve(OmegaConf.merge(saved, new))  # type: ignore[arg-type]
    given["run"]["dir"] = str(folder)
    if check(given, BY_KIND[kind]).evaluator.target is None:
        raise UsageError("evaluator=none evaluates nothing. Choose standard or checkpointed.")
    given.pop("sweep", None)
    starts = [os.getcwd(), *filter(None, [trained["run"].get("paths_from")])]
    config, _ = paths.make_absolute(given, lambda key, _: starts if lookup(new, key) else [])
    refuse_training_keys(config, trained, typed)
    command = [*program, *_config_flags(hydra, "eval"), *_command_overrides(hydra, given, config)]
    return Job(kind, config, command, _choices(hydra))


def saved_config(folder: Path) -> dict[str, Any]:
    """The run's config. It is empty if missing or damaged, which the job itself reports."""
    from trainkeel.run import migrate  # which loads NumPy

    with suppress(OSError, ValueError, yaml.YAMLError, OmegaConfBaseException):
        saved: Any = OmegaConf.to_container(OmegaConf.load(folder / "config.yaml"), resolve=True)
        if isinstance(saved, dict) and isinstance(saved.get("run"), dict):
            return migrate.config(saved)
    return {}


def _refuse_misplaced(composed: DictConfig, hydra: Any) -> None:
    """Without its header, an experiment's keys land under a key with its group's name."""
    for group, option in hydra.runtime.choices.items():
        if group in composed and group not in Config.model_fields:
            raise UsageError(
                f"{group}/{option}.yaml sets keys under {group}, where there are none. "
                "Make this its first line: # @package _global_"
            )


def _check_processes(config: dict[str, Any]) -> None:
    """Where something else starts the ranks, cluster.processes may only agree with it."""
    if (wanted := config["cluster"]["processes"]) == 1:
        return
    if config["backend"].get("tpu_pod"):
        raise UsageError("With backend.tpu_pod, each host is one process. Set cluster.processes=1.")
    placement = _placement()
    if placement.size > 1 and wanted not in (placement.size, placement.local_size):
        raise UsageError(
            f"cluster.processes={wanted}, but srun, torchrun or mpirun has started "
            f"{placement.size} ranks. Set cluster.processes=1, and give the number to the launcher."
        )


def _warn_of_ambiguous_paths(given: dict[str, Any], absolute: dict[str, Any]) -> None:
    for key, value in flatten(paths.from_here(given)).items():
        if value not in (lookup(given, key), taken := lookup(absolute, key)):
            _warn(f"{key} means {taken}, as when the run began, and not {value}.")


def _warn(message: str) -> None:
    """Logging is set up later, by each rank."""
    if _placement().rank == 0:
        print(f"Warning: {message}", file=sys.stderr)


def _placement() -> Any:
    from trainkeel.cluster.placement import find_placement  # a config error needn't wait for NumPy

    return find_placement()


def _command_overrides(hydra: Any, given: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """Overrides that give the same config at another time and from another folder."""
    moved = [key for key, value in flatten(config).items() if value != lookup(given, key)]

    def restate(override: str) -> str:
        match = OVERRIDE.fullmatch(override)
        if not match or "~" in match["prefix"]:
            return override
        value = lookup(config, match["key"], ...)
        may_differ = "$" in match["value"] or match["key"] in moved  # a sweep escapes the brace
        if not may_differ or value is ... or holds_secret(value):
            return override
        return f"{match['prefix']}{match['key']}={write_value(value)}"

    own = without_key(as_typed(hydra.overrides.task), "run.dir")
    return [restate(override) for override in own if not re.match(r"\+*sweep[.=]", override)]


def _run_to_evaluate(composed: DictConfig, follow: bool) -> Path:
    """With run.remote, a folder that has no run yet gets the remote run's records."""
    from trainkeel.data.cache import cache_dir  # these load NumPy
    from trainkeel.remote.mirror import fetch_records

    named, url = composed.run.dir, composed.run.get("remote")
    if not (named or url):
        raise UsageError("Say which run to evaluate: run.dir=DIR, or run.remote=URL")
    if url:
        refuse_credentials(url)
        url = paths.from_here({"run": {"remote": url}})["run"]["remote"]
    folder = Path(local_path(str(named or cache_dir() / "remote" / short_hash(url.rstrip("/")))))
    if follow:
        from trainkeel.jobs.follow_job import await_run

        timeout = composed.get("follow_timeout")  # the schema checks it, once there is a config
        await_run(folder, url, timeout if isinstance(timeout, int | float) else None)
    if url and not (named and any(folder.glob("[!.]*"))):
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


def refuse_secret_folder(node: DictConfig, key: str) -> None:
    """For Hydra's `run` or `sweep` node. `check` does this for the config's own keys."""
    if names_a_secret(str(OmegaConf.to_container(node))):
        raise UsageError(f"{key} names a folder, so it can't hold a secret. Choose another name.")


def local_path(path: str) -> str:
    if "://" in path:
        raise UsageError(f"run.dir must be a local folder. For {path}, use run.remote.")
    return os.path.abspath(os.path.expanduser(path))


def _choices(hydra: Any) -> dict[str, Any]:
    chosen: Any = OmegaConf.to_container(hydra.runtime.choices)
    return {group: option for group, option in chosen.items() if option and "hydra" not in group}


def _option_files(hydra: Any) -> dict[str, str]:
    folders = [s.path for s in hydra.runtime.config_sources if s.schema == "file"]
    return {
        group: str(file)
        for group, option in _choices(hydra).items()
        for folder in reversed(folders)  # the first that has it wins
        if (file := Path(folder, group, f"{option}.yaml")).is_file()
    }


def _config_flags(hydra: Any, usual_name: str = "train") -> list[str]:
    extra = [s.path for s in hydra.runtime.config_sources if s.provider == "command-line"]
    flags = [f"--config-dir={path}" for path in extra]
    if hydra.job.config_name != usual_name:
        flags.append(f"--config-name={hydra.job.config_name}")
    return flags


def agent_trial() -> str | None:
    """Names the trial, if `wandb agent` has started this command."""
    sweep, run = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    return f"wandb-{sweep}/{run}" if sweep and run else None


def default_name(overrides: list[str]) -> str:
    """A folder name that is new each time, except when a scheduler repeats a command."""
    if trial := agent_trial():
        return trial
    if job := os.environ.get("SLURM_JOB_ID"):
        return f"slurm-{job}-{short_hash(overrides)}"
    if rendezvous := os.environ.get("TORCHELASTIC_RUN_ID"):
        # The id is often just "none", but the agent's log folder is unique and outlasts restarts.
        agent = os.environ.get("TORCHELASTIC_ERROR_FILE", "").split("attempt_")[0]
        return f"torchrun-{short_hash(rendezvous, agent, overrides)}"
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def as_typed(overrides: Sequence[str]) -> list[str]:
    """The overrides, unresolved. Indexing Hydra's list could fail or give away a secret."""
    return OmegaConf.to_container(overrides)  # type: ignore[return-value]


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    return {match["key"]: match["value"] for match in map(OVERRIDE.fullmatch, overrides) if match}


def without_key(args: Iterable[str], key: str) -> list[str]:
    return [arg for arg in args if not arg.lstrip("+").startswith(f"{key}=")]


def resolved_overrides(overrides: Sequence[str], composed: DictConfig) -> list[str]:
    """The overrides, resolved unless they hold a secret. A bad config is reported later."""
    typed = as_typed(overrides)
    if not any("${" in override for override in typed):
        return typed
    try:
        config = resolve(OmegaConf.masked_copy(composed, [k for k in composed if k != "hydra"]))  # type: ignore[misc]
    except UsageError:
        return typed
    resolved = list(typed)
    for number, override in enumerate(typed):
        if not any(holds_secret(lookup(config, key)) for key in by_key([override])):
            with suppress(OmegaConfBaseException):
                resolved[number] = overrides[number]
    return resolved
