"""Where one job of a sweep writes, so that no two jobs share a folder, a URL or a file."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from trainkeel.base.secrecy import scrub
from trainkeel.config.compose import quote
from trainkeel.config.job import Job
from trainkeel.launch.jobs import local_path
from trainkeel.launch.overrides import typed, without
from trainkeel.run import migrate
from trainkeel.sweep.names import earlier_name, folder_name
from trainkeel.sweep.plan import Sweep


@dataclass(frozen=True)
class Place:
    sweep: Sweep
    name: str
    folder: Path

    @classmethod
    def of(cls, sweep: Sweep, composed: DictConfig, hydra: Any, values: dict[str, str]) -> "Place":
        parent = sweep.folder
        if sweep.kind == "train":
            with suppress(Exception):  # a bad run.dir is reported when the job is checked
                parent = Path(local_path(composed.run.dir or str(parent)))
        if (subdir := scrub(str(hydra.sweep.subdir), "message")) != ".":
            return cls(sweep, subdir.strip("/").replace("/", "_"), parent / subdir)
        former = migrate.former_job_identity(values)
        name = earlier_name(former, parent) or folder_name(values, sweep.varied, parent)
        named_itself = sweep.kind == "train" and "run.dir" in sweep.varied
        return cls(sweep, name, parent if named_itself else parent / name)

    def settle(self, job: Job, composed: DictConfig, hydra: Any) -> Job:
        """The job as it runs here, with the command that would continue it alone."""
        config, command, own = job.config, job.command, {}
        if job.kind == "eval":
            config["output"] = own["output"] = self._output(config["output"], composed)
        else:
            config["run"]["dir"] = str(self.folder)
            if (url := config["run"]["remote"]) and self.sweep.varied != {"run.remote"}:
                config["run"]["remote"] = own["run.remote"] = f"{url.rstrip('/')}/{self.name}"
        for key, value in own.items():
            command = [*without(command, key), f"{key}={quote(value)}"]
        if "hydra.mode=MULTIRUN" not in typed(hydra.overrides.hydra):  # the config asked, not -m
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
