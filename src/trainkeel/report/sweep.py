"""What varies across a sweep's runs, and which of them differ only in their seed."""

import json
import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainkeel.config.keys import has_role, is_under
from trainkeel.config.schema import UNNAMED
from trainkeel.report.runs import Run

# These may differ for each run and decide nothing, like the keys that don't name a sweep's job.
IGNORED = ("run.dir", "hydra")


@dataclass
class Group:
    """Runs that differ only in their seed."""

    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)

    @property
    def finished(self) -> list[Run]:
        """Only these count in a mean, since the others haven't had their chance."""
        return [run for run in self.runs if run.status == "finished"]


class Sweep:
    def __init__(self, runs: list[Run]) -> None:
        self.problems = [problem for run in runs for problem in run.problems]
        if versions := _data_versions(runs):
            self.problems.append(
                "Runs with the same data settings were trained on different data. The column "
                "data.contents tells them apart, and no mean mixes them."
            )
            for run in (run for run in runs if run.data):
                run.config["data.contents"] = versions[repr(run.data)]
        self.keys = _varied_keys(runs)
        if versions and "data.contents" not in self.keys:
            self.keys.append("data.contents")
        monitors = Counter((r.best["metric"], r.best["mode"]) for r in runs if r.best)
        self.monitor: str | None  # the one that most runs have
        self.monitor, mode = monitors.most_common(1)[0][0] if monitors else (None, "min")
        self.metrics = list(dict.fromkeys(k for r in runs for k in r.result.get("metrics", {})))
        self.final_metrics = list(dict.fromkeys(k for r in runs for k in r.final["metrics"]))

        def rank(value: float | None) -> float:
            return math.inf if value is None else value if mode == "min" else -value

        self.runs = sorted(runs, key=lambda run: rank(self.best(run)))
        groups: dict[str, Group] = {}
        for run in self.runs:
            settings = {key: setting(run, key) for key in self.keys if not is_seed(key)}
            groups.setdefault(repr(settings), Group(settings)).runs.append(run)
        self.groups = sorted(groups.values(), key=lambda group: rank(self.best_of(group)[0]))

    def best(self, run: Run) -> float | None:
        """The run's best value, unless it monitors another metric than most do."""
        return run.best["value"] if run.best and run.best["metric"] == self.monitor else None

    def best_of(self, group: Group) -> tuple[float | None, float | None]:
        return mean_and_std([self.best(run) for run in group.finished])


def mean_and_std(values: list[float | None]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation, where there are enough values."""
    known = [value for value in values if value is not None]
    mean = statistics.fmean(known) if known else None
    return mean, statistics.stdev(known) if len(known) > 1 else None


def is_seed(key: str) -> bool:
    """A fold of a cross-validation is averaged over as a seed is."""
    return key == "data.fold" or key.replace("_", ".").rpartition(".")[2] == "seed"


def setting(run: Run, key: str) -> Any:
    """The value of a key or a group. A job that never began a run has only its overrides."""
    value = run.choices.get(key, run.config.get(key))
    if key not in run.choices and key not in run.config and key in run.overrides:
        try:  # so that 1e-3 is the 0.001 of the runs that did begin
            value = OverridesParser.create().parse_override(f"key={run.overrides[key]}").value()
        except HydraException:
            value = run.overrides[key]
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _data_versions(runs: list[Run]) -> dict[str, str]:
    """A name for each version of the data, if the runs' settings don't explain why it differs."""
    found = defaultdict(set)
    for run in (run for run in runs if run.data):
        keys = [key for key in run.config if key.startswith("data.") and key != "data.workers"]
        keys += ["train.overfit", "train.batch_size"] if run.config.get("train.overfit") else []
        found[repr([(key, run.config[key]) for key in sorted(keys)])].add(repr(run.data))
    if all(len(contents) == 1 for contents in found.values()):
        return {}
    by_age = sorted(runs, key=lambda run: run.attempts[-1].get("started", 0) if run.attempts else 0)
    versions = dict.fromkeys(repr(run.data) for run in by_age if run.data)
    return {contents: f"version {number}" for number, contents in enumerate(versions, 1)}


def _varied_keys(runs: list[Run]) -> list[str]:
    """Overrides that vary, then config keys that vary for another reason than a group's choice."""

    def varies(key: str, among: list[Run]) -> bool:
        ignored = is_under(key, IGNORED) or has_role(key, UNNAMED)
        known = (run for run in among if run.config or key in run.overrides)
        return not ignored and len({setting(run, key) for run in known}) > 1

    overridden = dict.fromkeys(key for run in runs for key in run.overrides)
    keys = [key for key in overridden if varies(key, runs)]
    choices = [key for key in keys if any(key in run.choices for run in runs)]
    alike = defaultdict(list)
    for run in runs:
        alike[tuple(setting(run, key) for key in choices)].append(run)
    for key in dict.fromkeys(key for run in runs for key in run.config):
        if key not in keys and any(varies(key, among) for among in alike.values()):
            keys.append(key)
    return sorted(keys, key=is_seed)
