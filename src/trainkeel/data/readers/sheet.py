"""A CSV, TSV or Parquet file as named columns, each cell of which knows its row."""

import csv
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.data.readers.decoding import read_text

log = logging.getLogger(__name__)

MOST_TEXT_BYTES = 2**29
MOST_CELLS = 100_000_000
MOST_ROWS_ABOVE_HEADER = 50
_CELLS_AT_A_TIME = 200_000
_TOO_LARGE = "A table is held in memory: save it as .npy files, and use data=arrays."


@dataclass
class Sheet:
    path: Path
    columns: dict[str, Any]  # Arrow arrays, by the name as it is written
    rows: np.ndarray  # each row's number, as a spreadsheet would show it
    delimiter: str = ","

    def find(self, name: str, key: str) -> str:
        """The column's name as this file writes it."""
        same = [found for found in self.columns if plain(found) == plain(name)]
        if name in same or len(same) == 1:
            return name if name in same else same[0]
        if same:
            raise UsageError(f"{self.path}: the column {name!r} ({key}) could be any of {same}.")
        hint = did_you_mean(name, self.columns)
        raise UsageError(f"{self.path} has no column {name!r} ({key}). {hint}")

    def at(self, column: str, index: int) -> str:
        return f"{self.path}, row {self.rows[index]}, column {column!r}"


def plain(name: str) -> str:
    """Without what people vary in a column's name: letter case, spaces and underscores."""
    return re.sub(r"[\s_\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def read_sheet(path: Path, label: str, encoding: str | None) -> Sheet:
    """The header of a text file is the row that has `label` in it."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
            raise UsageError(f"{path} is a workbook or a zip file. Save the table as CSV.")
        sheet = _parquet(path) if magic == b"PAR1" else _delimited(path, label, encoding)
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"Can't read {path}: {error}") from None
    if not len(sheet.rows):
        raise UsageError(f"{path} has a header, but no rows.")
    return sheet


def _parquet(path: Path) -> Sheet:
    with pq.ParquetFile(path) as file:
        if file.metadata.num_rows * file.metadata.num_columns > MOST_CELLS:
            raise UsageError(f"{path} has more than {MOST_CELLS:,} cells. {_TOO_LARGE}")
        table = file.read()
    rows = np.arange(1, table.num_rows + 1)
    return Sheet(path, _named(path, table.column_names, table.columns, rows), rows)


def _delimited(path: Path, label: str, encoding: str | None) -> Sheet:
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise UsageError(f"{path} is larger than {MOST_TEXT_BYTES >> 20} MiB. {_TOO_LARGE}")
    lines = _lines(read_text(path, encoding))
    top = list(itertools.islice(lines, MOST_ROWS_ABOVE_HEADER + 1))
    delimiter, above = _find_header(path, top, label)
    records = _records(path, itertools.chain(top[above:], lines), delimiter, above + 1)
    _, header = next(records)
    width, rows = len(header), []
    chunks: list[list[Any]] = [[] for _ in header]
    body = ((row, cells) for row, cells in records if cells != header)  # as in files joined by cat
    while some := list(itertools.islice(body, _CELLS_AT_A_TIME // width + 1)):
        for row, cells in some:
            if any(cell.strip() for cell in cells[width:]):
                raise UsageError(
                    f"{path}, row {row}, has {len(cells)} cells, and the header has {width}. "
                    f"A cell with {delimiter!r} in it needs quotes."
                )
            cells[:] = cells[:width] + [""] * (width - len(cells))
        rows.append(np.array([row for row, _ in some]))
        for chunk, column in zip(chunks, zip(*(c for _, c in some), strict=True), strict=True):
            chunk.append(pc.utf8_trim_whitespace(pa.array(column, pa.string())))
    numbers = np.concatenate(rows or [np.empty(0, int)])
    columns = [pa.chunked_array(chunk, pa.string()) for chunk in chunks]
    return Sheet(path, _named(path, header, columns, numbers), numbers, delimiter)


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *whole, rest = (rest + piece).split("\n")
        yield from (line + "\n" for line in whole)
    yield rest.rstrip("\x1a")  # DOS's end of file


def _records(
    path: Path, lines: Iterator[str], delimiter: str, first: int
) -> Iterator[tuple[int, list[str]]]:
    """Rows that aren't blank, with their numbers."""
    row, taken = first - 1, list[str]()

    def noted() -> Iterator[str]:
        for line in itertools.chain(lines, [""]):  # so that an open quote always takes two lines
            taken.append(line)
            yield line

    try:
        reader = csv.reader(noted(), delimiter=delimiter, skipinitialspace=True)
        for row, cells in enumerate(reader, first):
            if len(taken) > 1 and (
                not _quotes_close("".join(taken), delimiter)
                or (row > first and _ends_in_rows(cells, delimiter))
            ):
                raise UsageError(f"{path}, row {row}, runs on. Is a quote left open?")
            taken.clear()
            if any(cell.strip() for cell in cells):
                yield row, cells
    except csv.Error as error:
        raise UsageError(f"{path}, row {row + 1}: {error}. Is a quote left open?") from None


def _quotes_close(record: str, delimiter: str) -> bool:
    """csv lets an open quote swallow rows, up to the next quote or the file's end."""
    cell = rf' *+(?:"(?:[^"]|"")*+" *+|(?!")[^{delimiter}\n]*+)'
    return bool(re.fullmatch(rf"{cell}(?:[{delimiter}]{cell})*+\n?", record))


def _ends_in_rows(cells: list[str], delimiter: str) -> bool:
    """As when a stray quote, such as that of 5", has closed an open one in the last column."""
    more = [line for line in cells[-1].split("\n")[1:] if line.strip()]
    return {line.count(delimiter) for line in more[:-1] or more} == {len(cells) - 1}


def _find_header(path: Path, lines: list[str], label: str) -> tuple[str, int]:
    """The delimiter, and how many lines are above the header."""
    best, score, names = None, (False, 0), []
    for (above, line), delimiter in itertools.product(enumerate(lines), ",;\t|"):
        try:
            rest = itertools.chain([line], lines[above + 1 :])  # a name may span lines
            cells = next(csv.reader(rest, delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        filled = [cell.strip() for cell in cells if cell.strip()]
        labelled = len(filled) > 1 and plain(label) in map(plain, filled)
        if (labelled, len(filled)) > score and not (score[0] and _has_numbers(filled)):
            best, score, names = (delimiter, above), (labelled, len(filled)), filled
    if best is None:
        raise UsageError(f"{path} is empty.")
    if not score[0]:
        raise UsageError(
            f"{path} has no header with the column {label!r} (data.label) and at least one other. "
            + did_you_mean(label, names[:30])
        )
    return best


def _has_numbers(cells: list[str]) -> bool:
    return any(re.fullmatch(r"[-+\d.,]+", cell) for cell in cells)


def _named(path: Path, names: list[str], columns: list[Any], rows: np.ndarray) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for number, (written, column) in enumerate(zip(names, columns, strict=True), 1):
        name = written.strip()
        if name in named:
            raise UsageError(f"{path} has two columns named {name!r}. Rename one.")
        if re.fullmatch(r"Unnamed: 0|__index_level_\d__", name):  # pandas' row numbers
            log.info(f"{path}: leaving out {name!r}, which numbers the rows.")
        elif name:
            named[name] = column
        elif (filled := pc.index(pc.not_equal(column, ""), True).as_py()) < 0:
            continue
        elif number == 1 and _is_index(column):
            log.info(f"{path}: leaving out the first column, which has no name.")
        else:
            raise UsageError(
                f"{path}, row {rows[filled]}, has a value in column {number}, which has no name."
            )
    return named


def _is_index(column: Any) -> bool:
    """Names of rows, or their numbers, which repeat in tables that pandas has joined."""
    return len(column.unique()) == len(column) or pc.all(pc.ascii_is_decimal(column)).as_py()
