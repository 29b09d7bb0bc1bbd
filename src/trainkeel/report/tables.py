"""The report's tables, which the console, the page and the CSV all show."""

import re
from typing import Any

from trainkeel.base.secrecy import printable
from trainkeel.loggers.console import number
from trainkeel.report import goodput
from trainkeel.report.runs import Run
from trainkeel.report.sweep import Sweep, setting, spread

Row = dict[str, Any]  # the rows of a table have the same keys

WIDEST_CELL = 100  # on the console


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
            row[f"last {key}"] = shown(*spread(values))
        for key in (key for key in sweep.final_metrics if not key.endswith("/examples")):
            values = [run.final["metrics"].get(key) for run in group.finished]
            row[f"{key} at the best step"] = shown(*spread(values))
        rows.append(row)
    return rows


def facts(run: Run) -> Row:
    planned, best, parent = run.result.get("planned_steps"), run.best, run.result.get("parent")
    share = goodput.goodput(goodput.total(goodput.seconds_by_attempt(run)))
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

    def row(name: Any, status: Any, steps: str | None, seconds: goodput.Seconds) -> Row:
        spent = {kind: f"{s:.1f}" for kind, s in (seconds | {"all": sum(seconds.values())}).items()}
        return {"attempt": name, "status": status, "range": steps} | spent

    accounts = goodput.seconds_by_attempt(run)
    rows = [
        row(a["number"], a.get("status"), f"{number(a.get('from_step'))}-{a.get('step')}", seconds)
        for a, seconds in zip(run.attempts, accounts, strict=True)
    ]
    return rows + [row("all", None, None, goodput.total(accounts))] * (len(rows) > 1)


def csv_table(sweep: Sweep) -> list[Row]:
    """One row a run, at full precision."""
    rows = []
    for group in sweep.groups:
        mean, deviation = sweep.best_of(group)
        for run in group.runs:
            seconds = goodput.total(goodput.seconds_by_attempt(run))
            rows.append(
                {"run": run.path.name}
                | {key: setting(run, key) for key in sweep.keys}
                | {"status": run.status, "step": run.step, "monitor": run.best.get("metric")}
                | {"best": run.best.get("value"), "best_step": run.best.get("step")}
                | {"best_mean": mean, "best_std": deviation, "seeds": len(group.finished)}
                | {key: run.result.get("metrics", {}).get(key) for key in sweep.metrics}
                | {f"best_step/{key}": run.final["metrics"].get(key) for key in sweep.final_metrics}
                | {"attempts": len(run.attempts), "goodput": goodput.goodput(seconds)}
                | {f"seconds/{kind}": spent for kind, spent in seconds.items()}
                | {"error": run.error}
            )
    return rows


def columns(rows: list[Row]) -> list[str]:
    """Those that have something to show."""
    return [key for key in rows[0] if any(row[key] is not None for row in rows)] if rows else []


def as_text(rows: list[Row]) -> str:
    names = columns(rows)
    lines = [[*map(one_line, names)], *([one_line(row[name]) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def one_line(value: Any) -> str:
    """With nothing that a terminal would act on."""
    text = printable(re.sub(r"\s", " ", number(value)))
    return text if len(text) <= WIDEST_CELL else text[: WIDEST_CELL - 3] + "..."
