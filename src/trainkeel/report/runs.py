"""Reading run folders, which may be live, killed or damaged, without disturbing them."""

import json
import math
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import yaml
from pydantic_core import from_json  # several times as fast as json, for millions of rows

from trainkeel.base.errors import FINISHED, PREEMPTED, UsageError
from trainkeel.base.files import is_locked
from trainkeel.base.secrecy import scrub
from trainkeel.config.compose import OVERRIDE
from trainkeel.config.keys import flatten, is_under
from trainkeel.run import migrate
from trainkeel.run.attempts import last_lasting_step
from trainkeel.run.folder import FOLLOW_RECORD, read_result

CHUNK_BYTES = 2**17  # small enough that its rows stay in the cache
POINTS_IN_A_SWEEP = 300  # a curve

_UNSCORED = ("follow", "follow_timeout", "output", "logger", "run", "cluster", "hydra")
_YAML = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray

    def averaged(self, points: int) -> "Curve":
        """The curve with at most `points`, each the mean of neighbouring ones."""
        if len(self.steps) <= points:
            return self
        starts = np.arange(0, len(self.steps), math.ceil(len(self.steps) / points))
        counts = np.diff(starts, append=len(self.steps))
        return Curve(*(np.add.reduceat(a, starts) / counts for a in (self.steps, self.values)))


def mean_curve(curves: list[Curve]) -> tuple[Curve, np.ndarray]:
    """The mean and the sample standard deviation of the curves that reach each step.

    Where only one does, the deviation is NaN.
    """
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    rows = [np.interp(steps, curve.steps, curve.values, np.nan, np.nan) for curve in curves]
    values = np.ma.masked_invalid(rows)
    return Curve(steps, values.mean(0).filled(np.nan)), values.std(0, ddof=1).filled(np.nan)


@dataclass(eq=False)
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
        """The best metric's name, mode, step and value. Empty before the first evaluation."""
        return self.result.get("best") or {}

    @property
    def final(self) -> dict[str, Any]:
        """The final sets' metrics, and the step whose weights they are of."""
        return self.result.get("final") or {"step": None, "metrics": {}}

    @property
    def choices(self) -> dict[str, Any]:
        return self.attempts[-1].get("choices", {}) if self.attempts else {}

    @property
    def started(self) -> float:
        return self.attempts[-1].get("started", 0) if self.attempts else 0

    def read(self, path: Path, parse: Callable[[bytes], Any] = json.loads) -> dict[str, Any]:
        """The parsed file. It is empty if missing, or if damaged, which is added to `problems`."""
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


def read_run(path: Path, problems: Iterable[str] = ()) -> Run:
    run = Run(path, problems=list(problems))
    locked = is_locked(path / ".lock")  # first, or a run that ends meanwhile would look killed
    run.result = read_result(path)
    run.status = run.result.get("status", "damaged")
    if run.status == "running" and locked is False and is_locked(path / ".lock") is False:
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
    run.curves |= _followers_curves(run)
    return run


def read_sweep(path: Path) -> list[Run]:
    """The runs in `path`, and its sweep's jobs that ran elsewhere or never began."""
    jobs = {child.resolve(): Run(child) for child in path.iterdir() if is_run(child)}
    runs, records = [], {}
    for file in path.glob(".jobs/*.json"):
        run = Run(path / file.stem, "not started")
        record = migrate.sweep_job(run.read(file))
        if not is_run(run.path) and is_run(folder := Path(record.get("folder", run.path))):
            run.path = folder
        jobs[run.path.resolve()], records[run.path.resolve()] = run, record
    for folder, run in sorted(jobs.items()):
        try:
            run = read_run(run.path, run.problems) if is_run(run.path) else run
        except (UsageError, OSError) as error:
            run.status, run.error = "unreadable", str(error)
        run.curves = {key: curve.averaged(POINTS_IN_A_SWEEP) for key, curve in run.curves.items()}
        _add_job(run, records.get(folder, {}))
        runs.append(run)
    return runs


def parent_curves(run: Run) -> dict[str, Curve]:
    """The curves of the run that this one was branched or copied from, if it is still there."""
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


def _followers_curves(run: Run) -> dict[str, Curve]:
    """What eval.py follow=true has scored, but for steps that the run has since gone back on."""
    curves: dict[str, Curve] = {}
    for file in sorted(run.path.glob(f"follow-*/{FOLLOW_RECORD}")):
        record = run.read(file)
        last = last_lasting_step(run.attempts, record.get("attempt", 0))
        # Equal names are averaged across seeds, so a name has all that the follower was given.
        given = sorted(_overrides(record.get("command", [])).items())
        own = ", ".join(f"{key}={value}" for key, value in given if not is_under(key, _UNSCORED))
        name = f"follow({own})" if own else "follow"
        if any(key.startswith(f"{name}/") for key in curves):  # the data or the run has changed
            name = file.parent.name
        for key, curve in read_curves(file.with_name("metrics.jsonl"))[0].items():
            if (kept := curve.steps <= last).any():
                curves[f"{name}/{key}"] = Curve(curve.steps[kept], curve.values[kept])
    return curves


def _add_job(run: Run, job: dict[str, Any]) -> None:
    run.overrides |= _overrides(job.get("overrides", []))
    if run.status == "not started" and job.get("exit_code") not in (None, PREEMPTED):
        ended_as = job["status"] if job.get("status") in ("pruned", "paused") else "finished"
        run.status = ended_as if job["exit_code"] == FINISHED else "failed"
    if job.get("error") and not run.error and run.status not in ("finished", "running"):
        run.error = scrub(job["error"])


def _overrides(arguments: list[str]) -> dict[str, str]:
    return {m["key"]: m["value"] for m in map(OVERRIDE.fullmatch, arguments) if m}


def read_curves(path: Path) -> tuple[dict[str, Curve], int]:
    """Each metric's finite values, and how many lines were damaged.

    A last line with no newline isn't damage: a live run may be writing it.
    """
    if not path.exists():
        return {}, 0
    parts: dict[str, list[np.ndarray]] = {}
    damaged = 0
    with path.open("rb") as file:
        while lines := file.readlines(CHUNK_BYTES):
            if not lines[-1].endswith(b"\n") and _parse(lines[-1]) is None:
                lines.pop()
            rows = _rows(lines)
            damaged += len(lines) - len(rows)
            steps = _column(rows, "step")
            for key in sorted(set().union(*rows)):
                if key != "step":
                    pairs = np.stack([steps, _column(rows, key)])
                    parts.setdefault(key, []).append(pairs[:, np.isfinite(pairs).all(0)])
    whole = {key: np.concatenate(pieces, axis=1) for key, pieces in parts.items()}
    return {key: Curve(*pairs) for key, pairs in whole.items() if pairs.size}, damaged


def _rows(lines: list[bytes]) -> list[dict[str, Any]]:
    rows = _parse(b"[%b]" % b",".join(lines)) or map(_parse, lines)
    return [row for row in rows if isinstance(row, dict) and "step" in row]


def _parse(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return None


def _column(rows: list[dict[str, Any]], key: str) -> np.ndarray:
    try:
        return np.fromiter(map(dict.get, rows, repeat(key), repeat(math.nan)), np.float64)
    except (TypeError, ValueError):
        values = [row.get(key) for row in rows]
        return np.array([v if isinstance(v, int | float) else math.nan for v in values], np.float64)
