"""The report as one HTML file, with no scripts and nothing to fetch, and a sweep's curves as PDF.

The page's charts are PNG, whose size doesn't grow with the data. Users' text stays outside them.
"""

import base64
import html
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain, cycle, repeat
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from trainkeel.loggers.console import number
from trainkeel.report import tables
from trainkeel.report.runs import (
    POINTS_IN_A_SWEEP,
    Curve,
    Run,
    confusions,
    mean_curve,
    parent_curves,
)
from trainkeel.report.tables import Group, Sweep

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
_PAPER_STYLE = {"pdf.fonttype": 42, "savefig.bbox": "tight", "legend.frameon": False}
_TIME_COLORS = ("#8a93a3", "#7a4fd6", "#e8710a", "#1a9e6c", "#2a6fdb", "#12a5c2", RED, GREY)


@dataclass(frozen=True)
class Line:
    curve: Curve
    color: str
    style: str = "solid"
    spread: np.ndarray | None = None  # of a band, on either side


class Html(str):
    """Markup. `tag` escapes everything else."""


def tag(name: str, /, *children: Any, **attributes: str) -> Html:
    inner = "".join(c if isinstance(c, Html) else html.escape(number(c)) for c in children)
    pairs = "".join(f' {k.rstrip("_")}="{html.escape(v)}"' for k, v in attributes.items())
    return Html(f"<{name}{pairs}>" + ("" if name == "img" else f"{inner}</{name}>"))


@rc_context(_STYLE)
def run_page(run: Run) -> str:
    restarts = [a["from_step"] for a in run.attempts[1:] if a.get("from_step") is not None]
    shown, rest = _charted(run.curves)
    drawn = [(parent_curves(run), GREY), (run.curves, COLORS[0])]
    plots = [
        (key, _png(_chart(key, [Line(c[key], color) for c, color in drawn if key in c], restarts)))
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


@rc_context(_STYLE)
def sweep_page(name: str, sweep: Sweep) -> str:
    colored = list(zip(_chosen_first(sweep), chain(COLORS, repeat(GREY)), strict=False))
    shown, rest = _charted_in_a_sweep(sweep)
    plots = []
    for key in shown:
        lines = [line for group, color in colored if (line := _mean_line(group, key, color))]
        for group, color in colored:
            others = (run for run in group.runs if run not in group.finished and key in run.curves)
            lines += [Line(run.curves[key], color, "dotted") for run in others]
        plots.append((key, _png(_chart(key, lines))))
    swatches = {group: _swatch(color) for group, color in colored}
    seeds = zip(sweep.groups, tables.seeds_table(sweep), strict=True)
    featured = [group for group, _ in colored[: len(COLORS)]]
    legend = zip(featured, _labels(featured), strict=True)
    return _page(
        name,
        _facts({"runs": len(sweep.runs), **Counter(run.status for run in sweep.runs)}),
        *_problems(sweep.problems),
        tag("h2", "Methods"),
        _note(tables.methods_caption(sweep)),
        _table(tables.methods_table(sweep)),
        tag("h2", "Across seeds"),
        _note("Mean ± sample standard deviation of the finished runs, the best first."),
        _table([{"": swatches[group]} | row for group, row in seeds]),
        *_curves(
            plots,
            "By step: the mean of a setting's finished runs, in a band of one standard deviation. "
            f"Other runs are dotted. A long curve is averaged down to {POINTS_IN_A_SWEEP} points.",
            rest,
            *(tag("span", swatches[group], f" {label}") for group, label in legend if label),
        ),
        tag("h2", "Runs"),
        _table(tables.runs_table(sweep)),
    )


@rc_context(_STYLE | _PAPER_STYLE)
def sweep_figures(sweep: Sweep) -> dict[str, bytes]:
    """A PDF of each chart, by file name, with the finished runs of the best settings."""
    groups = [group for group in _chosen_first(sweep) if group.finished]
    groups = groups[: max(len(COLORS), len(sweep.methods))]
    looks = cycle((color, style) for style in ("solid", "dashed", "dashdot") for color in COLORS)
    entries = list(zip(groups, _labels(groups), looks, strict=False))
    figures: dict[str, bytes] = {}
    for key in _charted_in_a_sweep(sweep)[0]:
        found = [(_mean_line(group, key, *look), label) for group, label, look in entries]
        if not (drawn := [(line, _in_font(label)) for line, label in found if line]):
            continue
        axes, content = _chart(key, [line for line, _ in drawn]), io.BytesIO()
        axes.set(xlabel="step", ylabel=_in_font(key))
        if keyed := [Line2D([], [], c=ln.color, ls=ln.style, label=s) for ln, s in drawn if s]:
            axes.legend(handles=keyed, loc="upper center", bbox_to_anchor=(0.5, -0.2))
        axes.figure.savefig(content, format="pdf", metadata={"CreationDate": None})  # type: ignore[union-attr]
        stem = re.sub(r"\W+", "-", key, flags=re.ASCII)[:100]
        stem += f"-{len(figures)}" * (f"{stem}.pdf" in figures)
        figures[f"{stem}.pdf"] = content.getvalue()
    return figures


def _chosen_first(sweep: Sweep) -> list[Group]:
    chosen = {method.chosen for method in sweep.methods}
    return sorted(sweep.groups, key=lambda group: group not in chosen)


def _labels(groups: list[Group]) -> list[str]:
    """Each names only what differs among these groups."""
    known = groups[0].settings if groups else {}
    keys = [key for key in known if len({group.settings[key] for group in groups}) > 1]
    return [tables.describe({key: group.settings[key] for key in keys}) for group in groups]


def _mean_line(group: Group, key: str, color: str, style: str = "solid") -> Line | None:
    if not (curves := [run.curves[key] for run in group.finished if key in run.curves]):
        return None
    mean, deviation = mean_curve(curves)
    return Line(mean, color, style, deviation)


def _in_font(text: str) -> str:
    """Shows a character that the font lacks by its code. A dollar sign would start a formula."""
    font = get_font(findfont(FontProperties()))
    known = (c if font.get_char_index(ord(c)) else f"[U+{ord(c):04X}]" for c in text)
    return "".join(known).replace("$", r"\$")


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
    wanted = tables.scored(keys)
    wanted.sort(key=lambda k: (k.startswith("perf/"), "loss" not in k, not k.startswith("eval/")))
    return wanted[:MOST_CHARTS], wanted[MOST_CHARTS:]


def _charted_in_a_sweep(sweep: Sweep) -> tuple[list[str], list[str]]:
    keys = dict.fromkeys(key for run in sweep.runs for key in run.curves)
    return _charted(key for key in keys if not key.startswith("perf/") or "per_second" in key)


def _curves(
    plots: list[tuple[str, bytes]], note: str, rest: list[str], *legend: Html
) -> list[Html]:
    note += f" There was no room for {', '.join(rest)}." if rest else ""
    figures = (tag("figure", tag("figcaption", name), _image(png, name)) for name, png in plots)
    return [
        tag("h2", "Curves"),
        _note(note if plots else "Nothing has been logged yet."),
        tag("p", *legend, class_="legend"),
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


def _chart(name: str, lines: list[Line], restarts: Sequence[int] = ()) -> Axes:
    """The first line is on top, and each restart has a dashed one."""
    axes = _axes(3.8, 2.3)
    for line in reversed(lines):
        steps, values, color = line.curve.steps, line.curve.values, line.color
        marker = "o" if len(steps) <= DOTS_UP_TO else ""
        axes.plot(steps, values, c=color, ls=line.style, lw=1.1, marker=marker, ms=2)
        if (spread := line.spread) is not None:
            axes.fill_between(steps, values - spread, values + spread, fc=color, alpha=0.2)
    for step in restarts:
        axes.axvline(step, color=RED, lw=0.8, ls="--")
    values = np.concatenate([line.curve.values for line in lines])
    if "loss" in name and 0 < values.min() < values.max() / LOG_SCALE_FROM:
        axes.set_yscale("log")
    elif np.abs(values).max() >= 10_000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid()
    return axes


def _heatmap(shares: np.ndarray) -> bytes:
    axes = _axes(3.8, 3.6)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    return _png(axes)


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height)).add_axes((0.15, 0.11, 0.81, 0.83))


def _png(axes: Axes) -> bytes:
    content = io.BytesIO()
    axes.figure.savefig(content, format="png", dpi=200, metadata={"Software": None})  # type: ignore[union-attr]
    return content.getvalue()
