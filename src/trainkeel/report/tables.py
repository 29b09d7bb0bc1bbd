"""The report's tables, which the console, the page and the CSV all show."""

import re
from typing import Any

from trainkeel.base.secrecy import printable
from trainkeel.loggers.console import aligned, number
from trainkeel.report.runs import Run
from trainkeel.report.sweep import Sweep, mean_and_std, setting

Row = dict[str, Any]  # the rows of a table have the same keys

WIDEST_CELL = 100  # on the console
USEFUL, REDONE, OTHER = "steps", "redone work", "other"
KINDS = ("start-up", "compile", "data wait", USEFUL, "evaluation", "checkpoints", REDONE, OTHER)
_KIND_OF_PHASE = {"read": "data wait", "step": USEFUL, "save": "checkpoints"}

Seconds = dict[str, float]  # by kind


def runs_table(sweep: Sweep) -> list[Row]:
    return [
        {
            **{key: setting(run, key) for key in sweep.keys},
            "status": run.status,
            "step": run.step,
            f"best {sweep.monitor}": sweep.best(run),
            "best step": None if sweep.best(run) is None else run.best["step"],
            "run": run.path.name,
            "error": run.error,
        }
        for run in sweep.runs
    ]


def seeds_table(sweep: Sweep) -> list[Row]:
    def shown(mean: float | None, deviation: float | None) -> Any:
        return mean if deviation is None else f"{number(mean)} ± {deviation:.2g}"

    rows = []
    for group in sweep.groups:
        row = group.settings | {"finished": f"{len(group.finished)} of {len(group.runs)}"}
        row[f"best {sweep.monitor}"] = shown(*sweep.best_of(group))
        for key in (key for key in sweep.metrics if not key.endswith("/examples")):
            values = [run.result.get("metrics", {}).get(key) for run in group.finished]
            row[f"last {key}"] = shown(*mean_and_std(values))
        for key in (key for key in sweep.final_metrics if not key.endswith("/examples")):
            values = [run.final["metrics"].get(key) for run in group.finished]
            row[f"{key} at the best step"] = shown(*mean_and_std(values))
        rows.append(row)
    return rows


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
        mean, deviation = sweep.best_of(group)
        for run in group.runs:
            seconds = total_seconds(run)
            rows.append(
                {"run": run.path.name}
                | {key: setting(run, key) for key in sweep.keys}
                | {"status": run.status, "step": run.step, "monitor": run.best.get("metric")}
                | {"best": run.best.get("value"), "best_step": run.best.get("step")}
                | {"best_mean": mean, "best_std": deviation, "seeds": len(group.finished)}
                | {key: run.result.get("metrics", {}).get(key) for key in sweep.metrics}
                | {f"best_step/{key}": run.final["metrics"].get(key) for key in sweep.final_metrics}
                | {"attempts": len(run.attempts), "goodput": goodput(seconds)}
                | {f"seconds/{kind}": spent for kind, spent in seconds.items()}
                | {"error": run.error}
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
