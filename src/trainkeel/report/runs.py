"""Reading run folders, which may be live, killed or damaged, without disturbing them."""

import errno
import json
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import yaml

from trainkeel.base.errors import FINISHED, PREEMPTED, UsageError
from trainkeel.base.secrecy import scrub
from trainkeel.config.compose import OVERRIDE
from trainkeel.config.keys import flatten
from trainkeel.report.curves import Curve, read_curves
from trainkeel.run import migrate
from trainkeel.run.folder import read_result

POINTS_IN_A_SWEEP = 300  # a curve

_YAML = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Run:
    path: Path
    status: str = "damaged"
    error: str | None = None
    result: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # flattened
    overrides: dict[str, str] = field(default_factory=dict)
    attempts: list[dict[str, Any]] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=dict)
    step: int | None = None
    data: dict[str, Any] = field(default_factory=dict)  # each set's length and fingerprint
    problems: list[str] = field(default_factory=list)  # what couldn't be read

    @property
    def best(self) -> dict[str, Any]:
        """Its metric, mode, step and value. Empty before the first evaluation."""
        return self.result.get("best") or {}

    @property
    def final(self) -> dict[str, Any]:
        """The final sets' metrics, and the step whose weights they are of."""
        return self.result.get("final") or {"step": None, "metrics": {}}

    @property
    def choices(self) -> dict[str, Any]:
        return self.attempts[-1].get("choices", {}) if self.attempts else {}

    def read(self, path: Path, parse: Callable[[bytes], Any] = json.loads) -> dict[str, Any]:
        """Empty for a file that is missing, or damaged, which is noted."""
        try:
            if isinstance(content := parse(path.read_bytes()), dict):
                return content
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, yaml.YAMLError):
            pass
        self.problems.append(f"{path} can't be read, and is left out.")
        return {}


def is_run(path: Path) -> bool:
    return os.path.isfile(path / "result.json") and os.path.isfile(path / "config.yaml")


def read_run(path: Path) -> Run:
    run = Run(path)
    locked = _is_locked(path / ".lock")  # first, or a run that ends meanwhile would look killed
    run.result = read_result(path)
    run.status = run.result.get("status", "damaged")
    if run.status == "running" and locked is False and _is_locked(path / ".lock") is False:
        run.status = "killed"
    config = run.read(path / "config.yaml", lambda content: yaml.load(content, _YAML))
    run.config = flatten(migrate.config(config))
    if not run.result:
        run.error = "result.json can't be read"
    elif error := run.result.get("error"):
        run.error = f"rank {error['rank']}, in {error['phase']}: {scrub(error['message'])}"
    run.data = run.read(path / "data.json").get("sets", {})
    numbered = {int(p.stem): p for p in path.glob("attempts/*.json") if p.stem.isdecimal()}
    records = ((number, run.read(numbered[number])) for number in sorted(numbered))
    run.attempts = [record | {"number": number} for number, record in records if record]
    if run.attempts:
        last = migrate.attempt(run.attempts[-1])
        run.overrides = _overrides(shlex.split(last.get("command", "")))
        if last.get("status") == "running":
            last["status"] = run.status
    run.curves, damaged = read_curves(path / "metrics.jsonl")
    for key in ("final/step", *run.final["metrics"]):  # a chart would put them at the last step
        run.curves.pop(key, None)
    if damaged:
        run.problems.append(f"{damaged} of the lines in {path / 'metrics.jsonl'} can't be read.")
    run.step = max([run.result.get("step", 0), *(int(c.steps[-1]) for c in run.curves.values())])
    return run


def read_sweep(path: Path) -> list[Run]:
    """The runs in `path`, and the jobs of its sweep that never began one."""
    jobs = {job.stem: job for job in path.glob(".jobs/*.json")}
    runs = []
    for name in sorted({*jobs, *(child.name for child in path.iterdir() if is_run(child))}):
        run = Run(path / name, "not started")
        try:
            run = read_run(run.path) if is_run(run.path) else run
        except (UsageError, OSError) as error:
            run.status, run.error = "unreadable", str(error)
        run.curves = {key: curve.averaged(POINTS_IN_A_SWEEP) for key, curve in run.curves.items()}
        if name in jobs:
            _add_job(run, migrate.sweep_job(run.read(jobs[name])))
        runs.append(run)
    return runs


def parent_curves(run: Run) -> dict[str, Curve]:
    """Empty unless the run is a branch or a copy, and its parent is still where it was."""
    parent = run.result.get("parent")
    if not parent or read_result(Path(parent["dir"])).get("id") != parent["id"]:
        return {}
    return read_curves(Path(parent["dir"], "metrics.jsonl"))[0]


def confusions(run: Run) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each matrix of the run's last evaluation and of its final sets, with its name and step."""
    curves = {key: curve for key, curve in run.curves.items() if key.startswith("eval/")}
    step = int(max((curve.steps[-1] for curve in curves.values()), default=-1))
    logged = {key: curve.values[-1] for key, curve in curves.items() if curve.steps[-1] == step}
    yield from _confusions_at(run, step, logged)
    yield from _confusions_at(run, run.final["step"], run.final["metrics"])


def _confusions_at(
    run: Run, step: int, logged: dict[str, Any]
) -> Iterator[tuple[str, int, np.ndarray]]:
    for folder in sorted(run.path.glob("evals/*")):
        prefix = "eval/" if folder.name == "eval" else f"eval/{unquote(folder.name)}/"
        for file in sorted(folder.glob(f"{step}-*/result.json")):
            found = {prefix + k: v for k, v in run.read(file).get("metrics", {}).items()}
            scalars = {k: v for k, v in found.items() if isinstance(v, int | float)}
            if scalars and scalars.items() <= logged.items():  # not eval.py's, on other data
                matrices = {k: np.array(v) for k, v in found.items() if k.endswith("confusion")}
                yield from ((key, step, m) for key, m in matrices.items() if m.ndim == 2)
                break


def _add_job(run: Run, job: dict[str, Any]) -> None:
    run.overrides |= _overrides(job.get("overrides", []))
    if run.status == "not started" and job.get("exit_code") not in (None, PREEMPTED):
        run.status = "finished" if job["exit_code"] == FINISHED else "failed"
    if job.get("error") and not run.error and run.status not in ("finished", "running"):
        run.error = scrub(job["error"])


def _overrides(arguments: list[str]) -> dict[str, str]:
    return {m["key"]: m["value"] for m in map(OVERRIDE.fullmatch, arguments) if m}


def _is_locked(path: Path) -> bool | None:
    """None where that can't be told. Taking the lock, even briefly, could turn a job away."""
    try:
        file = path.open("rb")
    except OSError:
        return None
    with file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return True if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return False
