"""Where each job of a sweep writes, so that no two share a folder, a URL or a file.

A job's name has its swept values, for people, and then a hash that identifies it.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from trainkeel.base.secrecy import scrub
from trainkeel.config.compose import quote
from trainkeel.config.job import Job
from trainkeel.config.keys import has_role
from trainkeel.config.schema import UNNAMED
from trainkeel.launch.jobs import local_path, short_hash, without_key
from trainkeel.run import migrate
from trainkeel.sweep.plan import Sweep

LONGEST_VALUE = 32
LONGEST_LABEL = 100


@dataclass(frozen=True)
class JobFolder:
    sweep: Sweep
    name: str
    folder: Path

    @classmethod
    def of(
        cls, sweep: Sweep, composed: DictConfig, hydra: Any, values: dict[str, str]
    ) -> "JobFolder":
        parent = sweep.folder
        if sweep.kind == "train":
            with suppress(Exception):  # a bad run.dir is reported when the job is checked
                parent = Path(local_path(composed.run.dir or str(parent)))
        if (subdir := scrub(str(hydra.sweep.subdir), "message")) != ".":
            return cls(sweep, subdir.strip("/").replace("/", "_"), parent / subdir)
        former = migrate.former_job_identity(values)
        name = existing_name(former, parent) or folder_name(values, sweep.varied, parent)
        named_itself = sweep.kind == "train" and "run.dir" in sweep.varied
        return cls(sweep, name, parent if named_itself else parent / name)

    def apply(self, job: Job, composed: DictConfig, hydra: Any) -> Job:
        """The job as it runs here, with the command that would continue it alone."""
        config, command, own = job.config, job.command, {}
        if job.kind == "eval":
            config["output"] = own["output"] = self._output(config["output"], composed)
        else:
            config["run"]["dir"] = str(self.folder)
            if (url := config["run"]["remote"]) and self.sweep.varied != {"run.remote"}:
                config["run"]["remote"] = own["run.remote"] = f"{url.rstrip('/')}/{self.name}"
        for key, value in own.items():
            command = [*without_key(command, key), f"{key}={quote(value)}"]
        command = [*command, "hydra.mode=RUN"]
        return replace(job, command=command, sweep=str(self.sweep.folder), named_dir=True)

    def _output(self, given: str | None, composed: DictConfig) -> str:
        if not given:
            return str(self.folder / "eval.json")
        unresolved: Any = OmegaConf.to_container(composed)
        written = unresolved.get("output") or ""
        if all(key == "output" or f"${{{key}}}" in written for key in self.sweep.varied):
            return given  # already different for each job
        stem, suffix = os.path.splitext(given)
        return f"{stem}.{self.name}{suffix}"


def identity(overrides: Iterable[str], varied: Collection[str], kind: str) -> dict[str, str]:
    """The overrides that make this job the one it is, sorted by key."""
    destination = "run.dir" if kind == "train" else "output"
    values = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    return {
        key: value
        for key, value in sorted(values.items())
        if key in varied or not (key == destination or has_role(key, UNNAMED))
    }


def folder_name(values: Mapping[str, str], varied: Collection[str], parent: Path) -> str:
    """A name that needs no quotes in a shell, a URL or an override."""
    if earlier := existing_name(values, parent):
        return earlier
    parts = [f"{_sanitized(key)}-{_sanitized(values[key])}" for key in values if key in varied]
    return ("_".join(parts)[:LONGEST_LABEL] or "job") + _suffix(values)


def existing_name(values: Mapping[str, str], parent: Path) -> str | None:
    """The name that the job already has, which differs if another key is swept this time."""
    suffix = _suffix(values)
    earlier = [*parent.glob(f"*{suffix}"), *parent.glob(f".jobs/*{suffix}.json")]
    return earlier[0].name.removesuffix(".json") if earlier else None


def _suffix(values: Mapping[str, str]) -> str:
    return f"_{short_hash(*values.items())}"


def _sanitized(text: str) -> str:
    """Keeps the end, which is where paths differ."""
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[-LONGEST_VALUE:].strip(".-")
