"""What varies across a sweep's runs, and the tables that the console, the page and the CSV show."""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainkeel.base.secrecy import printable
from trainkeel.config.keys import has_role, is_seed, is_under, settings_of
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
# Runs that differ in these can't be ranked against each other, so each value is a method.
INCOMPARABLE = ("data.contents", "train.monitor", "train.monitor_mode")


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


@dataclass(eq=False)
class Group:
    """Runs that differ only in their seed."""

    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    by_seed: dict[str, Run] = field(default_factory=dict)  # the last finished run of each

    @property
    def finished(self) -> list[Run]:
        """Only these count in a mean, since the others haven't had their chance, or are copies."""
        return list(self.by_seed.values())

    @property
    def losses(self) -> dict[str, float]:
        """Each seed's best train.monitor, with the sign that makes less better."""
        return {seed: _loss(run) for seed, run in self.by_seed.items() if run.best}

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
    rivals: list[Group]

    def __post_init__(self) -> None:
        """Chooses by the eval set alone, among those with the most seeds, on those in common."""
        most = max(len(group.losses) for group in self.rivals)
        self.complete = [g for g in self.rivals if g.finished and len(g.losses) == most]

        def rank(group: Group) -> float:
            shared = [s for s in group.losses if all(s in g.losses for g in self.complete)]
            return sum(group.losses[seed] for seed in shared or group.losses)

        self.chosen = min(self.complete, key=rank, default=Group({}))

    def left_out(self) -> list[str]:
        """Says why, for each run that had no part in the choice."""
        reasons = []
        for group in self.rivals:
            reasons += [run.status for run in group.runs if run.status != "finished"]
            copies = sum(run.status == "finished" for run in group.runs) - len(group.finished)
            reasons += ["repeating a seed"] * copies
            if group not in self.complete:
                reasons += ["of a setting that lacks seeds"] * len(group.finished)
        return reasons

    @property
    def setting(self) -> dict[str, Any]:
        settings = self.chosen.settings.items()
        return {key: value for key, value in settings if key not in self.name and value is not None}


class Sweep:
    def __init__(
        self, runs: list[Run], method_keys: list[str] | None = None, tied: Collection[str] = ()
    ) -> None:
        """By default, the config groups that vary name a method. `tied` keys follow the seed."""
        self.problems = [problem for run in runs for problem in run.problems]
        if versions := _data_versions(runs, "seed" in tied):
            self.problems.append(
                "Runs with the same data settings were trained on different data. The column "
                "data.contents tells them apart, and no mean mixes them."
            )
            for run in (run for run in runs if run.data):
                run.config["data.contents"] = versions[repr(run.data)]
        self.keys = _varied_keys(runs)
        self.monitors = list(dict.fromkeys(run.best["metric"] for run in runs if run.best))
        self.metrics = list(dict.fromkeys(k for r in runs for k in r.result.get("metrics", {})))
        self.final_metrics = list(dict.fromkeys(k for r in runs for k in r.final["metrics"]))
        self.directions = _directions(runs)

        settings = settings_of([{k: setting(run, k) for k in self.keys} for run in runs], tied)
        for run, each in zip(runs, settings, strict=True):  # "version 1" doesn't spell a seed
            each["data.contents"] = run.config.get("data.contents")
        varied = [key for key in settings[0] if len({each[key] for each in settings}) > 1]
        self.seed_keys = [key for key in self.keys if key not in varied]
        groups: dict[str, Group] = {}
        for run, each in sorted(zip(runs, settings, strict=True), key=lambda p: p[0].started):
            group = groups.setdefault(repr(each), Group({key: each[key] for key in varied}))
            group.runs.append(run)
            if run.status == "finished":
                group.by_seed[repr([setting(run, k) for k in self.keys if is_seed(k)])] = run
        self.runs = sorted(runs, key=lambda run: _rank([run]))
        self.groups = sorted(groups.values(), key=lambda group: _rank(group.finished))

        if method_keys is None:
            method_keys = [key for key in varied if any(key in run.choices for run in runs)]
        self.method_keys = [key for key in varied if key in (*method_keys, *INCOMPARABLE)]
        by_name = defaultdict(list)
        for group in self.groups:
            by_name[tuple((key, group.settings[key]) for key in self.method_keys)].append(group)
        self.methods = [Method(dict(name), rivals) for name, rivals in by_name.items()]


def best_value(run: Run, monitor: str | None) -> float | None:
    return run.best["value"] if run.best and run.best["metric"] == monitor else None


def _loss(run: Run) -> float:
    return run.best["value"] * (1 if run.best["mode"] == "min" else -1)


def _rank(runs: list[Run]) -> tuple[Any, ...]:
    """The best mean comes first among those of one metric, and no score comes last."""
    known = [run for run in runs if run.best]
    return (0, known[0].best["metric"], statistics.fmean(map(_loss, known))) if known else (1,)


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


def left_out(*methods: Method) -> str | None:
    """Counts the runs that had no part in a choice, as in "6 pruned, 1 failed"."""
    reasons = Counter(reason for method in methods for reason in method.left_out())
    return ", ".join(f"{count} {reason}" for reason, count in reasons.most_common()) or None


def setting(run: Run, key: str) -> Any:
    """The value of a key or a group. A job that never began a run has only its overrides."""
    value = run.choices.get(key, run.config.get(key))
    if key not in run.choices and key not in run.config and key in run.overrides:
        try:  # so that 1e-3 is the 0.001 of the runs that did begin
            value = OverridesParser.create().parse_override(f"key={run.overrides[key]}").value()
        except HydraException:
            value = run.overrides[key]
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _data_versions(runs: list[Run], swept_seeds: bool) -> dict[str, str]:
    """A name for each version of the data, if the runs' settings don't explain why it differs."""

    def is_explained(pairs: set[tuple[Any, str]]) -> bool:
        seeds, contents = (len(set(column)) for column in zip(*pairs, strict=True))
        return contents == 1 or (swept_seeds and seeds == contents == len(pairs))  # a random split

    found = defaultdict(set)
    for run in (run for run in runs if run.data):
        keys = [key for key in run.config if key.startswith("data.") and key != "data.workers"]
        keys += ["train.overfit", "train.batch_size"] if run.config.get("train.overfit") else []
        settings = repr([(key, run.config[key]) for key in sorted(keys)])
        found[settings].add((run.config.get("seed"), repr(run.data)))
    if all(map(is_explained, found.values())):
        return {}
    by_age = sorted(runs, key=lambda run: run.started)
    versions = dict.fromkeys(repr(run.data) for run in by_age if run.data)
    return {contents: f"version {number}" for number, contents in enumerate(versions, 1)}


def _varied_keys(runs: list[Run]) -> list[str]:
    """Overrides that vary, then config keys that vary for another reason than a group's choice."""

    def varies(key: str, among: list[Run]) -> bool:
        ignored = is_under(key, IGNORED) or has_role(key, UNNAMED)
        known = (run for run in among if run.config or key in run.overrides)
        return not ignored and len({setting(run, key) for run in known}) > 1

    overridden = dict.fromkeys(key for run in runs for key in run.overrides)
    keys = [key for key in overridden | dict.fromkeys(INCOMPARABLE) if varies(key, runs)]
    # A config lacks a group's name, and has a dict as the keys inside it.
    choices = [key for key in keys if any(run.config and key not in run.config for run in runs)]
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
            **{f"best {key}": best_value(run, key) for key in sweep.monitors},
            "best step": run.best.get("step"),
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
            **{f"best {key}": group.best(key).shown() for key in sweep.monitors},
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
            "left out": left_out(method),
        }
        for method in sweep.methods
    ]


def methods_caption(sweep: Sweep) -> str:
    text = "Each method's best setting on the eval set, as mean ± standard deviation over seeds."
    if not sweep.final_metrics:
        text += " No run has scored evaluator.final_sets, so the scores are those that chose it."
    if sweep.seed_keys:
        text += f" A mean's runs differ in {one_line(', '.join(sweep.seed_keys))}."
    if others := left_out(*sweep.methods):
        text += f" Of {len(sweep.runs)} jobs, these are left out: {others}."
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
        is_chosen = any(method.chosen is group for method in sweep.methods)
        for run in group.runs:
            seconds, best = total_seconds(run), group.best(run.best.get("metric"))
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
                | {"error": run.error, "chosen": is_chosen and run in group.finished}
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
