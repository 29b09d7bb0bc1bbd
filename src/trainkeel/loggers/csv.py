"""logger=csv: metrics.csv, with one row a step and one column a metric."""

import csv
import io
import math
import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

from trainkeel.base.files import replacing, write_atomically
from trainkeel.loggers import Logger, RunInfo
from trainkeel.stats import Summary

__all__ = ["CsvLogger"]

_FORMULA = re.compile(r"(?!-[0-9]+\Z)\s*[=+@-]")  # a class may be named -1, which is harmless


class CsvLogger(Logger):
    """The file is whole after each write, since a killed run closes nothing."""

    def start(self, run: RunInfo) -> None:
        self._path = run.folder / "metrics.csv"
        self._columns = ["step"]
        self._row: dict[str, Any] = {}  # the last one, to which an evaluation may still add
        self._row_bytes = 0
        write_atomically(self._path, csv_line(self._columns))
        for step, values in run.earlier_rows():
            self.write(step, values)

    def write(self, step: int, values: dict[str, Any]) -> None:
        numbers = {k: v for k, v in values.items() if not isinstance(v, Summary)}
        if not numbers:
            return
        if new := [key for key in numbers if key not in self._columns]:
            self._add_columns(new)
        if self._row.get("step") != step:
            self._row, self._row_bytes = {}, 0
        self._row |= numbers | {"step": step}
        with self._path.open("r+b") as file:
            file.seek(-self._row_bytes, io.SEEK_END)
            self._row_bytes = file.write(csv_line(map(self._row.get, self._columns)))
            file.truncate()

    def _add_columns(self, names: list[str]) -> None:
        with (
            self._path.open(newline="", encoding="utf-8") as old,
            replacing(self._path) as draft,
            draft.open("w", newline="", encoding="utf-8") as new,
        ):
            rows = csv.reader(old)
            header = [*next(rows), *map(_cell, names)]
            csv.writer(new).writerows(chain([header], (row + [""] * len(names) for row in rows)))
        self._columns += names
        self._row_bytes += len(names) if self._row else 0  # a comma each


def csv_line(values: Iterable[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(map(_cell, values))
    return line.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> Any:
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return None if isinstance(value, float) and not math.isfinite(value) else value
