"""The report as one HTML file, with no scripts and nothing to fetch.

Charts are PNG, whose size doesn't grow with the data. Users' text stays outside them, in the HTML.
"""

import base64
import html
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import chain, repeat
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from trainkeel.loggers.console import number
from trainkeel.report import tables
from trainkeel.report.runs import POINTS_IN_A_SWEEP, Curve, Run, confusions, parent_curves
from trainkeel.report.tables import Sweep

MOST_CHARTS = 24
MOST_CLASSES_IN_A_TABLE = 30
MOST_MISTAKES = 10
COLORS = ("#2a6fdb", "#e8710a", "#1a9e6c", "#c2379b", "#7a4fd6", "#12a5c2", "#8a5a2b", "#b3a100")
GREY, RED = "#b8bec7", "#d62f2f"
DOTS_UP_TO = 30  # points, so that a curve with one shows
LOG_SCALE_FROM = 30  # times between a loss's largest and least values

_STYLE: Any = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "xtick.color": "#596273",
    "ytick.color": "#596273",
    "grid.color": "#eceef2",
    "agg.path.chunksize": 10_000,
}
_TIME_COLORS = ("#8a93a3", "#7a4fd6", "#e8710a", "#1a9e6c", "#2a6fdb", "#12a5c2", RED, GREY)


class Html(str):
    """Markup. `tag` escapes everything else."""


def tag(name: str, /, *children: Any, **attributes: str) -> Html:
    inner = "".join(c if isinstance(c, Html) else html.escape(number(c)) for c in children)
    pairs = "".join(f' {k.rstrip("_")}="{html.escape(v)}"' for k, v in attributes.items())
    return Html(f"<{name}{pairs}>" + ("" if name == "img" else f"{inner}</{name}>"))


def run_page(run: Run) -> str:
    restarts = [a["from_step"] for a in run.attempts[1:] if a.get("from_step") is not None]
    shown, rest = _charted(run.curves)
    drawn = [(parent_curves(run), GREY), (run.curves, COLORS[0])]
    plots = [
        (key, _chart(key, [(c[key], color) for c, color in drawn if key in c], restarts))
        for key in shown
    ]
    marked = "By step. A dashed line marks where an attempt resumed." if restarts else "By step."
    marked += " The parent's curves are grey." if drawn[0][0] else ""
    settings = [{"key": key, "value": value} for key, value in run.config.items()]
    return _page(
        run.path.name,
        _facts(tables.facts(run)),
        *_problems(run.problems),
        *_time(run),
        *_curves(plots, marked, rest),
        *_confusions(run),
        tag("details", tag("summary", "Config"), _table(settings)),
    )


def sweep_page(name: str, sweep: Sweep) -> str:
    colors = chain(COLORS, repeat(GREY))
    colored = list(zip(sweep.groups, colors, strict=False))
    runs = [(run, color) for group, color in colored for run in group.runs]
    keys = dict.fromkeys(key for run in sweep.runs for key in run.curves)
    shown, rest = _charted(k for k in keys if not k.startswith("perf/") or "per_second" in k)
    plots = [
        (key, _chart(key, [(run.curves[key], c) for run, c in runs if key in run.curves]))
        for key in shown
    ]
    seeds = zip(colored, tables.seeds_table(sweep), strict=True)
    return _page(
        name,
        _facts({"runs": len(runs), **Counter(run.status for run in sweep.runs)}),
        *_problems(sweep.problems),
        tag("h2", "Across seeds"),
        _note("Mean ± sample standard deviation of the finished runs, the best first."),
        _table([{"": _swatch(color)} | row for (_, color), row in seeds]),
        *_curves(
            plots,
            "By step, one line a run, in the colors above. "
            f"A long curve is averaged down to {POINTS_IN_A_SWEEP} points.",
            rest,
        ),
        tag("h2", "Runs"),
        _table(tables.runs_table(sweep)),
    )


def _page(title: str, *parts: Html) -> str:
    style = Html(files(__package__).joinpath("style.css").read_text())
    head = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    body = tag("body", tag("h1", title), Html("\n".join(parts)))
    page = tag("html", tag("head", head, tag("title", title), tag("style", style)), body, lang="en")
    return f"<!doctype html>\n{page}\n"


def _time(run: Run) -> list[Html]:
    seconds = tables.total_seconds(run)
    if not (whole := sum(seconds.values())):
        return []
    bar, legend = [], []
    for kind, color in zip(tables.KINDS, _TIME_COLORS, strict=True):
        share = seconds[kind] / whole
        bar.append(tag("span", style=f"width:{share:.3%};background:{color}", title=kind))
        legend.append(tag("span", _swatch(color), f" {kind} {share:.1%}"))
    text = "In seconds. Goodput is the share of the time that went into steps that were kept."
    if len(run.attempts) > 1:
        text += f" The {tables.seconds_between_attempts(run):.0f} s between attempts don't count."
    return [
        tag("h2", "Where the time went"),
        _note(text),
        tag("div", *bar, class_="bar"),
        tag("p", *legend, class_="legend"),
        _table(tables.time_table(run)),
    ]


def _charted(keys: Iterable[str]) -> tuple[list[str], list[str]]:
    """The keys that get a chart, losses first and perf/ last, and the keys that don't fit."""
    wanted = [key for key in keys if not key.endswith("/examples")]
    wanted.sort(key=lambda k: (k.startswith("perf/"), "loss" not in k, not k.startswith("eval/")))
    return wanted[:MOST_CHARTS], wanted[MOST_CHARTS:]


def _curves(plots: list[tuple[str, bytes]], note: str, rest: list[str]) -> list[Html]:
    note += f" There was no room for {', '.join(rest)}." if rest else ""
    figures = (tag("figure", tag("figcaption", name), _image(png, name)) for name, png in plots)
    return [
        tag("h2", "Curves"),
        _note(note if plots else "Nothing has been logged yet."),
        tag("div", *figures, class_="charts"),
    ]


def _confusions(run: Run) -> list[Html]:
    parts = []
    for key, step, counts in confusions(run):
        names = run.read(run.path / "data.json").get("spec", {}).get("class_names") or []
        names = names if len(names) == len(counts) else range(len(counts))
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        parts.append(tag("h2", f"{key} at step {step}"))
        parts.append(_note("Each row is a label, and each column a prediction."))
        if len(counts) <= MOST_CLASSES_IN_A_TABLE:
            parts.append(_matrix(names, counts, shares))
        else:
            picture = tag("figure", _image(_heatmap(shares), key))
            parts.append(tag("div", picture, _mistakes(names, counts), class_="charts"))
    return parts


def _matrix(names: Sequence[Any], counts: np.ndarray, shares: np.ndarray) -> Html:
    def cell(count: int, share: float) -> Html:
        ink = "#fff" if share > 0.6 else "inherit" if count else GREY
        return tag("td", count, style=f"background:rgb(42 111 219/{share**0.5:.2f});color:{ink}")

    upright = "upright" if any(len(str(name)) > 3 for name in names) else ""
    header = tag("tr", tag("th"), *(tag("th", tag("span", n, class_=upright)) for n in names))
    rows = (
        tag("tr", tag("th", name), *map(cell, row, share))
        for name, row, share in zip(names, counts.tolist(), shares, strict=True)
    )
    return tag("div", tag("table", header, *rows, class_="matrix"), class_="wide")


def _mistakes(names: Sequence[Any], counts: np.ndarray) -> Html:
    wrong = counts * ~np.eye(len(counts), dtype=bool)
    worst = np.unravel_index(np.argsort(-wrong, axis=None)[:MOST_MISTAKES], wrong.shape)
    pairs = [(i, j) for i, j in zip(*worst, strict=True) if wrong[i, j]]
    return _table(
        [{"label": names[i], "taken for": names[j], "times": wrong[i, j]} for i, j in pairs]
    )


def _table(rows: list[tables.Row]) -> Html:
    names = tables.columns(rows)
    header = tag("tr", *(tag("th", name) for name in names))
    body = (tag("tr", *(_cell(name, row[name]) for name in names)) for row in rows)
    return tag("div", tag("table", header, *body), class_="wide")


def _cell(column: str, value: Any) -> Html:
    if column == "status" and value in ("failed", "killed", "damaged", "unreadable"):
        return tag("td", value, class_="bad")
    return tag("td", value, class_="error") if column == "error" else tag("td", value)


def _facts(facts: tables.Row) -> Html:
    kinds = {key: "error bad" if key == "error" else "" for key in facts}
    return tag(
        "dl", *(tag("div", tag("dt", k), tag("dd", facts[k], class_=kinds[k])) for k in facts)
    )


def _problems(problems: list[str]) -> list[Html]:
    return [tag("p", problem, class_="bad") for problem in problems]


def _image(png: bytes, name: str) -> Html:
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(png).decode()}", alt=name)


def _swatch(color: str) -> Html:
    return tag("i", style=f"background:{color}")


def _note(text: str) -> Html:
    return tag("p", text, class_="note")


def _chart(name: str, curves: Sequence[tuple[Curve, str]], restarts: Sequence[int] = ()) -> bytes:
    """Each curve in its color, the first on top, and a dashed line at each restart."""
    with rc_context(_STYLE):
        axes = _axes(3.8, 2.3)
        curves = curves[::-1]
        points = [np.column_stack([curve.steps, curve.values]) for curve, _ in curves]
        axes.add_collection(LineCollection(points, colors=[c for _, c in curves], linewidths=1.1))
        for curve, color in curves:
            if len(curve.steps) <= DOTS_UP_TO:
                axes.plot(curve.steps, curve.values, "o", color=color, ms=2)
        for step in restarts:
            axes.axvline(step, color=RED, lw=0.8, ls="--")
        values = np.concatenate([curve.values for curve, _ in curves])
        if "loss" in name and 0 < values.min() < values.max() / LOG_SCALE_FROM:
            axes.set_yscale("log")
        elif np.abs(values).max() >= 10_000:
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.autoscale()
        axes.grid()
        return _png(axes)


def _heatmap(shares: np.ndarray) -> bytes:
    with rc_context(_STYLE):
        axes = _axes(3.8, 3.6)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        return _png(axes)


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height)).add_axes((0.15, 0.11, 0.81, 0.83))


def _png(axes: Axes) -> bytes:
    content = io.BytesIO()
    axes.figure.savefig(content, format="png", dpi=200, metadata={"Software": None})  # type: ignore[union-attr]
    return content.getvalue()
