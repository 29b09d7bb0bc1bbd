"""What earlier attempts logged, from which a logger catches up when a run continues."""

import json
from collections.abc import Iterator
from typing import Any

from trainkeel.loggers import RunInfo


def earlier_rows(run: RunInfo) -> Iterator[tuple[int, dict[str, Any]]]:
    """The rows of metrics.jsonl up to `run.step`, as `Logger.write` got their numbers.

    Training goes on meanwhile, so the evaluation of `run.step` may come both here and in a write.
    """
    path = run.folder / "metrics.jsonl"
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
                step = row.pop("step")
            except (ValueError, KeyError):  # being written, or damaged
                continue
            if step > run.step:
                return
            yield step, {key: value for key, value in row.items() if value is not None}
