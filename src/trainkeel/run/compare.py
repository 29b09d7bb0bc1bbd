"""Where two runs first differ: in their curves, or in the traces of base/trace.py."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from trainkeel.base.errors import listed

Curves = dict[int, dict[str, Any]]  # a step to the values logged at it, apart from timings
Trace = dict[int, list[dict[str, Any]]]  # a step to each rank's line


class Difference(NamedTuple):
    step: int
    what: str


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Skips a line that isn't whole, since a kill may have cut the last one short."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            yield json.loads(line)


def read_curves(run: Path) -> Curves:
    curves: Curves = {}
    for row in read_lines(run / "metrics.jsonl"):
        values = {key: value for key, value in row.items() if not key.startswith("perf/")}
        curves.setdefault(values.pop("step"), {}).update(values)
    return curves


def read_trace(folder: Path) -> Trace:
    """Returns only the steps that every rank got through."""
    files = sorted(folder.glob("rank*.jsonl"), key=lambda path: int(path.stem[4:]))
    trace: Trace = {}
    for lines in zip(*map(read_lines, files), strict=False):
        trace.setdefault(lines[0]["step"], list(lines))
    return trace


def shared(seen: Curves, wanted: Curves) -> Curves:
    """Returns the values of `seen` that `wanted` has too, and means only over the same steps."""
    own, theirs = _window_starts(seen), _window_starts(wanted)
    found = {
        step: {
            key: value
            for key, value in values.items()
            if key in wanted.get(step, ())
            and (own.get(step) == theirs.get(step) or not key.startswith("train/"))
        }
        for step, values in seen.items()
    }
    return {step: values for step, values in found.items() if values}


def first_in_curves(seen: Curves, wanted: Curves) -> Difference | None:
    for step, values in sorted(seen.items()):
        for key, value in values.items():
            if value != (other := wanted.get(step, {}).get(key, "absent")):
                return Difference(step, f"{key} is {value}, not {other}")
    return None


def first_in_batches(seen: Trace, wanted: Trace) -> Difference | None:
    for step in sorted(seen.keys() & wanted.keys()):
        rows, expected = global_rows(seen[step]), global_rows(wanted[step])
        for name in differing(rows, expected) if rows and expected else ():  # a start has no batch
            pairs = zip(rows.get(name, []), expected.get(name, []), strict=False)
            same, size = sum(a == b for a, b in pairs), len(expected.get(name) or rows[name])
            what = f"the batch differs, in {name!r} of {size - same} of {size} examples"
            return Difference(step, what if same < size else "the batch differs in size")
    return None


def first_in_states(seen: Trace, wanted: Trace, most_names: int = 1) -> Difference | None:
    for step in sorted(seen.keys() & wanted.keys()):
        for rank, (line, expected) in enumerate(zip(seen[step], wanted[step], strict=False)):
            if names := differing(line["state"], expected["state"]):
                what = f"{listed(names, most_names)} {'differ' if len(names) > 1 else 'differs'}"
                return Difference(step, f"{what} on rank {rank}" if len(seen[step]) > 1 else what)
    return None


def global_rows(lines: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Returns the global batch: each array's rows, in rank order."""
    names = sorted(lines[0]["rows"])
    return {name: [row for line in lines for row in line["rows"].get(name, ())] for name in names}


def differing(seen: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [name for name in wanted | seen if seen.get(name) != wanted.get(name)]


def training_rows(curves: Curves) -> list[int]:
    """Returns the steps at which training stats were logged, in order."""
    return sorted(step for step, row in curves.items() if any(k.startswith("train/") for k in row))


def _window_starts(curves: Curves) -> dict[int, int]:
    return {end: start for start, end in pairwise([0, *training_rows(curves)])}
