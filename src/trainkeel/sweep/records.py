"""How each job of a sweep ended, and the table of them all."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev

from trainkeel.base.errors import BAD_INPUT, FAILED, FINISHED, PREEMPTED
from trainkeel.base.files import write_json
from trainkeel.loggers.console import aligned, number
from trainkeel.run.folder import read_result
from trainkeel.sweep.plan import Sweep

WIDEST_CELL = 40
FOLD = "data.fold"


@dataclass
class Record:
    number: int
    name: str
    overrides: list[str]
    status: str = "unfinished"  # or finished, skipped, failed, stopped, not started
    exit_code: int = FAILED
    error: str | None = None
    metric: str | None = None
    value: float | None = None

    def begin(self, sweep: Sweep) -> None:
        self._path(sweep).unlink(missing_ok=True)  # how it last ended no longer holds
        write_json(sweep.mailbox / f"{self.number}.json", asdict(self))

    def end(self, sweep: Sweep) -> None:
        write_json(self._path(sweep), asdict(self))
        write_json(sweep.mailbox / f"{self.number}.json", asdict(self))

    def _path(self, sweep: Sweep) -> Path:
        return sweep.folder / ".jobs" / f"{self.name}.json"


def read_records(sweep: Sweep) -> list[Record]:
    """The records of this start of the sweep, in order."""
    records = [Record(**json.loads(path.read_bytes())) for path in sweep.mailbox.glob("*.json")]
    return sorted(records, key=lambda record: record.number)


def overall_exit_code(records: list[Record]) -> int:
    codes = {record.exit_code for record in records}
    if codes == {BAD_INPUT}:
        return BAD_INPUT
    return FAILED if codes - {FINISHED, PREEMPTED} else max(codes, default=FINISHED)


def summary(sweep: Sweep, records: list[Record]) -> str:
    keys = sorted(sweep.varied)
    metrics = sorted({record.metric for record in records if record.metric})
    best = "best " if sweep.kind == "train" else ""
    rows = [["#", *keys, "status", *(best + metric for metric in metrics), "folder"]]
    for record in records:
        values = dict(override.partition("=")[::2] for override in record.overrides)
        varied = [_cell(values.get(key, "-")) for key in keys]
        scores = [number(record.value if metric == record.metric else None) for metric in metrics]
        rows.append([str(record.number), *varied, record.status, *scores, record.name])
    causes = [f"\nJob {r.number} ({r.name}):\n  {r.error}" for r in records if r.error]
    folds = _across_folds(sweep, records)
    return "\n".join(["", aligned(rows), *folds, *causes, "", f"Sweep folder: {sweep.folder}"])


def _across_folds(sweep: Sweep, records: list[Record]) -> Iterator[str]:
    """Averages the last evaluation, since the best one was chosen by the fold that it scores."""
    groups = defaultdict(list)
    for record in records if FOLD in sweep.varied and sweep.kind == "train" else ():
        rest = [o for o in record.overrides if o.partition("=")[0] in {*sweep.varied} - {FOLD}]
        if record.status in ("finished", "skipped"):
            groups[" ".join(rest)].append(read_result(sweep.folder / record.name)["metrics"])
    for name, results in groups.items():
        yield f"\nMean ± standard deviation of {len(results)} folds, at the end: {name}".rstrip()
        for key in (key for key in results[0] if not key.endswith("/examples")):
            values = [result.get(key) for result in results]
            if len(values) > 1 and all(isinstance(value, int | float) for value in values):
                yield f"  {key}  {number(fmean(values))} ± {stdev(values):.2g}"


def _cell(value: str) -> str:
    value = " ".join(value.split())
    return value if len(value) <= WIDEST_CELL else f"...{value[3 - WIDEST_CELL :]}"
