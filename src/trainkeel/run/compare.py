"""Where two runs first differ: in their curves, or in the traces of base/trace.py."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Curves = dict[int, dict[str, Any]]  # a step to the values logged at it, apart from timings
Trace = dict[int, list[dict[str, Any]]]  # a step to each rank's line
ABSENT = "absent"


@dataclass(frozen=True)
class Difference:
    step: int
    what: str


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Those that are whole: a kill may have cut the last one short."""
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
    """Only the steps that every rank got through."""
    files = sorted(folder.glob("rank*.jsonl"), key=lambda path: int(path.stem[4:]))
    trace: Trace = {}
    for lines in zip(*map(read_lines, files), strict=False):
        trace.setdefault(lines[0]["step"], list(lines))
    return trace


def shared(seen: Curves, wanted: Curves) -> Curves:
    """The values of `seen` that `wanted` has too. A training mean must be over the same steps."""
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
            if value != (other := wanted.get(step, {}).get(key, ABSENT)):
                return Difference(step, f"{key} is {value}, not {other}")
    return None


def first_in_batches(seen: Trace, wanted: Trace) -> Difference | None:
    for step in _common_steps(seen, wanted):
        rows, expected = global_rows(seen[step]), global_rows(wanted[step])
        for name in differing(rows, expected) if rows and expected else ():  # a start has no batch
            pairs = zip(rows.get(name, []), expected.get(name, []), strict=False)
            same, size = sum(a == b for a, b in pairs), len(expected.get(name) or rows[name])
            what = f"the batch differs, in {name!r} of {size - same} of {size} examples"
            return Difference(step, what if same < size else "the batch differs in size")
    return None


def first_in_states(seen: Trace, wanted: Trace, most_names: int = 1) -> Difference | None:
    for step in _common_steps(seen, wanted):
        for rank, (line, expected) in enumerate(zip(seen[step], wanted[step], strict=False)):
            if names := differing(line["state"], expected["state"]):
                what, more = ", ".join(names[:most_names]), len(names) - most_names
                what += f" and {more} more" if more > 0 else ""
                what += " differ" if len(names) > 1 else " differs"
                return Difference(step, f"{what} on rank {rank}" if len(seen[step]) > 1 else what)
    return None


def global_rows(lines: list[dict[str, Any]]) -> dict[str, list[str]]:
    """The global batch: each array's rows, in rank order."""
    names = sorted(lines[0]["rows"])
    return {name: [row for line in lines for row in line["rows"].get(name, ())] for name in names}


def differing(seen: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [name for name in wanted | seen if seen.get(name) != wanted.get(name)]


def _common_steps(seen: Trace, wanted: Trace) -> list[int]:
    return sorted(seen.keys() & wanted.keys())


def _window_starts(curves: Curves) -> dict[int, int]:
    ends = sorted(step for step, row in curves.items() if any(k[:6] == "train/" for k in row))
    return dict(zip(ends, [0, *ends], strict=False))
