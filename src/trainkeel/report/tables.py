"""What varies across a sweep's runs, and the tables that the console, the page and the CSV show."""

import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainkeel.base.secrecy import printable
from trainkeel.config.keys import has_role, is_seed, is_under
from trainkeel.config.schema import UNNAMED
from trainkeel.loggers.console import aligned, number
from trainkeel.report.runs import Run

Row = dict[str, Any]  # the rows of a table have the same keys

WIDEST_CELL = 100  # on the console
USEFUL, REDONE, OTHER = "steps", "redone work", "other"
KINDS = ("start-up", "compile", "data wait", USEFUL, "evaluation", "checkpoints", REDONE, OTHER)
_KIND_OF_PHASE = {"read": "data wait", "step": USEFUL, "save": "checkpoints"}

Seconds = dict[str, float]  # by kind

# These may differ for each run and decide nothing, like the keys that don't name a sweep's job.
IGNORED = ("run.dir", "hydra")


@dataclass(frozen=True)
class Score:
    """One metric across seeds."""

    mean: float | None
    std: float | None  # the sample's
    note: str  # says so if some of the seeds have no value

    @classmethod
    def of(cls, values: list[float | None]) -> "Score":
        known = [value for value in values if value is not None]
        mean = statistics.fmean(known) if known else None
        std = statistics.stdev(known) if len(known) > 1 else None
        return cls(mean, std, f" ({len(known)} of {len(values)})" * (len(known) < len(values)))

    def shown(self) -> Any:
        if self.mean is None or (self.std is None and not self.note):
            return self.mean
        return number(self.mean) + ("" if self.std is None else f" ± {self.std:.2g}") + self.note


@dataclass
class Group:
    """Runs that differ only in their seed."""

    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)

    @property
    def finished(self) -> list[Run]:
        """Only these count in a mean, since the others haven't had their chance."""
        return [run for run in self.runs if run.status == "finished"]

    def best(self, monitor: str | None) -> Score:
        return Score.of([best_value(run, monitor) for run in self.finished])

    def last(self, key: str) -> Score:
        return Score.of([run.result.get("metrics", {}).get(key) for run in self.finished])

    def final(self, key: str) -> Score:
        return Score.of([run.final["metrics"].get(key) for run in self.finished])


@dataclass
class Method:
    """The settings that compete for one row of a paper's table."""

    name: dict[str, Any]
    runs: list[Run]  # of all its settings
    chosen: Group  # by the eval set alone; it has no runs if none has finished

    @property
    def setting(self) -> dict[str, Any]:
        settings = self.chosen.settings.items()
        return {key: value for key, value in settings if key not in self.name and value is not None}


class Sweep:
    def __init__(self, runs: list[Run], method_keys: list[str] | None = None) -> None:
        """By default, a method is named by the config groups that vary."""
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
        self.monitor, sign = _usual_monitor(runs)
        self.monitors = list(dict.fromkeys(run.best["metric"] for run in runs if run.best))
        self.metrics = list(dict.fromkeys(k for r in runs for k in r.result.get("metrics", {})))
        self.final_metrics = list(dict.fromkeys(k for r in runs for k in r.final["metrics"]))
        self.directions = _directions(runs)

        self.runs = sorted(runs, key=lambda run: _rank(best_value(run, self.monitor), sign))
        groups: dict[str, Group] = {}
        for run in self.runs:
            settings = {key: setting(run, key) for key in self.keys if not is_seed(key)}
            groups.setdefault(repr(settings), Group(settings)).runs.append(run)
        self.groups = sorted(groups.values(), key=lambda g: _rank(g.best(self.monitor).mean, sign))

        if method_keys is None:
            method_keys = [key for key in self.keys if any(key in run.choices for run in runs)]
        named = {*method_keys, "data.contents"}
        self.method_keys = [key for key in self.keys if key in named and not is_seed(key)]
        by_name = defaultdict(list)
        for group in self.groups:
            by_name[tuple(group.settings[key] for key in self.method_keys)].append(group)
        self.methods = [self._method(rivals) for rivals in by_name.values()]

    def _method(self, rivals: list[Group]) -> Method:
        """A method may monitor another metric than the others do, such as eval/ema/loss."""
        monitor, sign = _usual_monitor([run for group in rivals for run in group.finished])
        finished = [group for group in rivals if group.finished] or [Group({})]
        chosen = min(finished, key=lambda group: _rank(group.best(monitor).mean, sign))
        name = {key: rivals[0].settings[key] for key in self.method_keys}
        return Method(name, [run for group in rivals for run in group.runs], chosen)


def best_value(run: Run, monitor: str | None) -> float | None:
    return run.best["value"] if run.best and run.best["metric"] == monitor else None


def _usual_monitor(runs: list[Run]) -> tuple[str | None, int]:
    """The metric that most of them monitor, and the sign that makes its best value the least."""
    monitors = Counter((run.best["metric"], run.best["mode"]) for run in runs if run.best)
    metric, mode = monitors.most_common(1)[0][0] if monitors else (None, "min")
    return metric, 1 if mode == "min" else -1


def _rank(value: float | None, sign: int) -> float:
    return math.inf if value is None else sign * value


def _directions(runs: list[Run]) -> dict[str, str]:
    """As each metric declares it, or else as a metric of its name is monitored on another set."""
    directions = {run.best["metric"]: run.best["mode"] for run in runs if run.best}
    by_name = {"loss": "min"} | {key.split("/")[-1]: mode for key, mode in directions.items()}
    for run in runs:
        for key in run.final["metrics"]:
            if mode := run.final.get("better", {}).get(key) or by_name.get(key.split("/")[-1]):
                directions[key] = mode
    return directions


def describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items() if value is not None)


def left_out(runs: list[Run]) -> str | None:
    """Counts the runs that are in no mean, as in "6 pruned, 1 failed"."""
    statuses = Counter(run.status for run in runs if run.status != "finished")
    return ", ".join(f"{count} {status}" for status, count in statuses.most_common()) or None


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


def runs_table(sweep: Sweep) -> list[Row]:
    return [
        {
            **{key: setting(run, key) for key in sweep.keys},
            "status": run.status,
            "step": run.step,
            f"best {sweep.monitor}": best_value(run, sweep.monitor),
            "best step": None if best_value(run, sweep.monitor) is None else run.best["step"],
            "run": run.path.name,
            "error": run.error,
        }
        for run in sweep.runs
    ]


def seeds_table(sweep: Sweep) -> list[Row]:
    finals = scored(sweep.final_metrics)
    return [
        {
            **group.settings,
            "finished": f"{len(group.finished)} of {len(group.runs)}",
            f"best {sweep.monitor}": group.best(sweep.monitor).shown(),
            **{f"last {key}": group.last(key).shown() for key in scored(sweep.metrics)},
            **{f"{key} at the best step": group.final(key).shown() for key in finals},
        }
        for group in sweep.groups
    ]


def methods_table(sweep: Sweep) -> list[Row]:
    return [
        {
            **method.name,
            "setting": describe(method.setting) or None,
            "seeds": len(method.chosen.finished),
            **{f"best {key}": method.chosen.best(key).shown() for key in sweep.monitors},
            **{key: method.chosen.final(key).shown() for key in scored(sweep.final_metrics)},
            "left out": left_out(method.runs),
        }
        for method in sweep.methods
    ]


def methods_caption(sweep: Sweep) -> str:
    text = "Each method's best setting on the eval set, as mean ± standard deviation over seeds."
    if not sweep.final_metrics:
        text += " No run has scored evaluator.final_sets, so the scores are those that chose it."
    if others := left_out(sweep.runs):
        text += f" Of {len(sweep.runs)} jobs, these are in no mean: {others}."
    return text


def scored(keys: Iterable[str]) -> list[str]:
    """Leaves out the counts of examples."""
    return [key for key in keys if not key.endswith("/examples")]


def facts(run: Run) -> Row:
    planned, best, parent = run.result.get("planned_steps"), run.best, run.result.get("parent")
    share = goodput(total_seconds(run))
    row = {
        "status": run.status,
        "step": f"{run.step} of {planned}" if planned else run.step,
        "parent": parent and f"{parent['dir']}, at step {parent['step']}",
        "attempts": len(run.attempts),
        "goodput": None if share is None else f"{share:.1%}",
        f"best {best.get('metric')}": best.get("value"),
        "best step": best.get("step"),
        **{f"last {key}": value for key, value in run.result.get("metrics", {}).items()},
        **{f"{key} at step {run.final['step']}": v for key, v in run.final["metrics"].items()},
        "error": run.error,
    }
    return {key: value for key, value in row.items() if value is not None}


def time_table(run: Run) -> list[Row]:
    """Seconds, for each attempt and then for all."""

    def row(name: Any, status: Any, steps: str | None, seconds: Seconds) -> Row:
        spent = {kind: f"{s:.1f}" for kind, s in (seconds | {"all": sum(seconds.values())}).items()}
        return {"attempt": name, "status": status, "range": steps} | spent

    by_attempt = seconds_by_attempt(run)
    rows = [
        row(a["number"], a.get("status"), f"{number(a.get('from_step'))}-{a.get('step')}", seconds)
        for a, seconds in zip(run.attempts, by_attempt, strict=True)
    ]
    return rows + [row("all", None, None, total_seconds(run))] * (len(rows) > 1)


def csv_table(sweep: Sweep) -> list[Row]:
    """One row a run, at full precision."""
    rows = []
    for group in sweep.groups:
        best = group.best(sweep.monitor)
        is_chosen = any(method.chosen is group for method in sweep.methods)
        for run in group.runs:
            seconds = total_seconds(run)
            rows.append(
                {"run": run.path.name}
                | {key: setting(run, key) for key in sweep.keys}
                | {"status": run.status, "step": run.step, "monitor": run.best.get("metric")}
                | {"best": run.best.get("value"), "best_step": run.best.get("step")}
                | {"best_mean": best.mean, "best_std": best.std, "seeds": len(group.finished)}
                | {key: run.result.get("metrics", {}).get(key) for key in sweep.metrics}
                | {f"best_step/{key}": run.final["metrics"].get(key) for key in sweep.final_metrics}
                | {"attempts": len(run.attempts), "goodput": goodput(seconds)}
                | {f"seconds/{kind}": spent for kind, spent in seconds.items()}
                | {"error": run.error, "chosen": is_chosen and run.status == "finished"}
            )
    return rows


def columns(rows: list[Row]) -> list[str]:
    """The names of the columns that have a value."""
    return [key for key in rows[0] if any(row[key] is not None for row in rows)] if rows else []


def as_text(rows: list[Row]) -> str:
    names = columns(rows)
    lines = [[*map(one_line, names)], *([one_line(row[name]) for name in names] for row in rows)]
    return aligned(lines)


def one_line(value: Any) -> str:
    """The value as a short line, with nothing that a terminal would act on."""
    text = printable(re.sub(r"\s", " ", number(value)))
    return text if len(text) <= WIDEST_CELL else text[: WIDEST_CELL - 3] + "..."


def seconds_by_attempt(run: Run) -> list[Seconds]:
    """Redone work is an attempt's time in steps and data wait, times its share of lost steps."""
    dead = run.status in ("killed", "failed")
    kept = (run.result.get("checkpoint") or 0) if dead else float("inf")
    by_attempt = []
    for attempt in reversed(run.attempts):
        seconds = dict.fromkeys(KINDS, 0.0)
        for phase, spent in attempt.get("seconds", {}).items():
            seconds[_KIND_OF_PHASE.get(phase, phase if phase in KINDS else OTHER)] += spent
        first, last = attempt.get("from_step"), attempt.get("step", 0)
        if first is not None:
            lost = (last - max(min(kept, last), first)) / (last - first) if last > first else 0.0
            for kind in (USEFUL, "data wait"):
                seconds[REDONE] += seconds[kind] * lost
                seconds[kind] *= 1 - lost
            kept = min(kept, first)
        by_attempt.append(seconds)
    return by_attempt[::-1]


def total_seconds(run: Run) -> Seconds:
    by_attempt = seconds_by_attempt(run)
    return {kind: sum(seconds[kind] for seconds in by_attempt) for kind in KINDS}


def goodput(seconds: Seconds) -> float | None:
    """The share of the time that went into steps that were kept."""
    whole = sum(seconds.values())
    return seconds[USEFUL] / whole if whole else None


def seconds_between_attempts(run: Run) -> float:
    return sum(
        max(after["started"] - before["started"] - sum(before["seconds"].values()), 0.0)
        for before, after in zip(run.attempts, run.attempts[1:], strict=False)
    )
