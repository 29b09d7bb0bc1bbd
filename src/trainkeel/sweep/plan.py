"""What a sweep decides before its first job, and passes to all of them."""

import secrets
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from trainkeel.base.errors import UsageError
from trainkeel.cluster.placement import find_placement
from trainkeel.config.check import refuse_credentials
from trainkeel.config.compose import quote
from trainkeel.config.keys import lookup
from trainkeel.config.paths import START
from trainkeel.launch.jobs import (
    as_typed,
    by_key,
    default_name,
    local_path,
    refuse_secret_folder,
    resolved_overrides,
    saved_config,
)
from trainkeel.run.folder import read_result
from trainkeel.sweep.launchers import joblib_override

DEFAULT_FOLDER = "sweeps"  # as hydra.sweep.dir, it stands for a new folder inside it


@dataclass(frozen=True)
class Sweep:
    kind: str
    program: list[str]
    folder: Path
    varied: frozenset[str]  # the keys that have several values
    direction: str | None  # in which the sweeper optimises, if it does
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    import_path: list[str] = field(default_factory=lambda: list(sys.path))

    @property
    def mailbox(self) -> Path:
        """Files are the one channel that reaches the jobs under every launcher."""
        return self.folder / f".launch-{self.token}"

    def stop(self) -> None:
        (self.mailbox / "stop").touch()

    def is_stopping(self) -> bool:
        return (self.mailbox / "stop").exists()


def plan(kind: str, program: list[str], config: DictConfig) -> Sweep:
    if find_placement().size > 1:
        raise UsageError(
            "A sweep starts its own processes, so run -m without torchrun, srun or mpirun. "
            "Use cluster.processes=N, or hydra/launcher=slurm."
        )
    sweeper: Any = OmegaConf.to_container(config.hydra.sweeper)
    params = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    overrides = [*params, *as_typed(config.hydra.overrides.task)]
    _check_remotes(config, overrides)
    last = {o.key_or_group: o for o in OverridesParser.create().parse_overrides(overrides)}
    varied = frozenset(key for key, override in last.items() if override.is_sweep_override())
    return Sweep(kind, program, _folder(kind, config), varied, _direction(config))


def hydra_overrides(sweep: Sweep, config: DictConfig) -> list[str]:
    """The overrides that make Hydra carry out the plan."""
    overrides = ["~hydra.callbacks.detect_sweep", f"hydra.sweep.dir={quote(str(sweep.folder))}"]
    if sweep.direction:
        overrides.append(f"hydra.sweeper.direction={sweep.direction}")
    if "joblib" in config.hydra.launcher._target_:
        overrides.append(joblib_override())
    if sweep.kind == "train" and START not in by_key(as_typed(config.hydra.overrides.task)):
        # So that a job which is yet to begin reads relative paths as the earlier ones did.
        earlier = next(sweep.folder.glob("*/config.yaml"), None)
        if earlier and (start := lookup(saved_config(earlier.parent), START)):
            overrides.append(f"++{START}={quote(start)}")
    return overrides


def _check_remotes(config: DictConfig, overrides: list[str]) -> None:
    """Each job checks its own too, but by then Hydra has saved a URL's query in multirun.yaml."""
    unresolved: Any = OmegaConf.to_container(config)
    given = [arg for arg in overrides if arg.lstrip("+").startswith("run.remote=")]
    for text in (*given, unresolved.get("run", {}).get("remote")):
        refuse_credentials(str(text))


def _folder(kind: str, config: DictConfig) -> Path:
    refuse_secret_folder(config.hydra.sweep, "hydra.sweep.dir")
    named = str(config.hydra.sweep.dir)
    on_command_line = any(
        "hydra.sweep.dir=" in arg for arg in as_typed(config.hydra.overrides.hydra)
    )
    if named == DEFAULT_FOLDER and not on_command_line:
        if kind == "train" and not OmegaConf.is_interpolation(config.run, "dir") and config.run.dir:
            named = str(config.run.dir)
        else:
            overrides = resolved_overrides(config.hydra.overrides.task, config)
            named = f"{DEFAULT_FOLDER}/{default_name(overrides)}"
    folder = Path(local_path(named))
    if folder.is_dir() and read_result(folder):
        raise UsageError(f"{folder} holds a single run. Give the sweep a folder of its own.")
    return folder


def _direction(config: DictConfig) -> str | None:
    """`auto` is a guess: a metric declares its direction only in a job, which checks this one."""
    direction = config.hydra.sweeper.get("direction")
    if direction == "auto":
        train = config.get("train", {})
        mode = train.get("monitor_mode") or ("max" if "acc" in train.get("monitor", "") else "min")
        return f"{mode}imize"
    name = getattr(direction, "name", direction)
    if name not in (None, "minimize", "maximize"):
        raise UsageError(f"hydra.sweeper.direction={name}: expected auto, minimize or maximize.")
    return name
