"""metrics.jsonl as arrays."""

import math
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json  # several times as fast as json, for millions of rows

CHUNK_BYTES = 2**17  # small enough that its rows stay in the cache


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray

    def averaged(self, points: int) -> "Curve":
        """With at most `points`, each the mean of a stretch of neighbours."""
        if len(self.steps) <= points:
            return self
        starts = np.arange(0, len(self.steps), math.ceil(len(self.steps) / points))
        counts = np.diff(starts, append=len(self.steps))
        return Curve(*(np.add.reduceat(a, starts) / counts for a in (self.steps, self.values)))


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
