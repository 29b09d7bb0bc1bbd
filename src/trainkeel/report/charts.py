"""Charts as PNG, whose size doesn't grow with the data. Users' text stays outside, in the HTML."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from trainkeel.report.runs import Curve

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


def lines(name: str, curves: Sequence[tuple[Curve, str]], restarts: Sequence[int] = ()) -> bytes:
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


def heatmap(shares: np.ndarray) -> bytes:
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
