"""CSV and its kin. The first lines tell the delimiter and the header, and Arrow parses the rows."""

import csv
import io
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainkeel.base.errors import UsageError
from trainkeel.data.readers.decoding import open_text, opened

log = logging.getLogger(__name__)

MISSING = {"", "nan", "#n/a", "null", "na", "n/a", "?"}
NO_NUMBER = MISSING | {"none", "-"}  # these two may be categories
_NUMERIC = re.compile(r"[-+\u2212.,]*\d[-+\d.,e\s']*|true|false", re.IGNORECASE)
Rows = list[list[str]]


def plain(name: str) -> str:
    """Without what people vary in a column's name: case, spaces, underscores and NumPy's #."""
    return re.sub(r"^#|[\s_\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def read_delimited(
    path: Path, column: str, encoding: str | None, header: bool | str, words: list[str] | None
) -> tuple[pa.Table, np.ndarray, str]:
    """The table, each row's number in the file, and the delimiter."""
    with open_text(path, encoding) as file:
        lines = [file.readline().lstrip("\ufeff"), *file.readlines(2**16), file.readline()]
        splits = {delimiter: _split(lines, delimiter) for delimiter in "\t;|, "}
        delimiter = max(splits, key=lambda delimiter: _fit(splits[delimiter], column))
        if not any(map(any, rows := splits[delimiter])):
            raise UsageError(f"{path} is empty.")
        names, skip = _header(path, rows, column, header)
        body = [row for row in rows[skip:] if any(row)]
        if (names[0], delimiter) == ("#", " "):  # as numpy.savetxt begins a header
            names = names[1:]
        if delimiter != "," and {len(row) for row in body if row[-1]} == {len(names) + 1}:
            names = ["", *names]  # R gives its rows' names no cell in the header
        typed = {} if words is None else _number_types(names, body, delimiter, words)
        for types in (typed, {}):  # a later row may have more than a plain number
            with suppress(ValueError):
                table = _parse(str(path), names, skip, types, delimiter, file.encoding)
                texts = (cells for cells in table.columns if cells.type == pa.string())
                odd = (pc.match_substring_regex(cells, '^ +"|[\r\n\x1a]') for cells in texts)
                if not (any(pc.any(found).as_py() for found in odd) or _ends_in_quote(path)):
                    return *_without_blanks(path, table, skip), delimiter
        tidied = _tidied(path, itertools.chain(lines, file), delimiter, skip, len(names))
        return *_without_blanks(path, _parse(tidied, names, 0, {}, ",", "utf-8"), skip), delimiter


def _split(lines: list[str], delimiter: str) -> Rows:
    rows: Rows = []
    with suppress(csv.Error):
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            rows.append([cell.strip() for cell in cells])
    return rows


def _naming(rows: Rows, column: str) -> Rows:
    """Those of the first rows that have this name. A number is a position, and isn't sought."""
    if _NUMERIC.fullmatch(column):
        return []
    return [row for row in rows[:51] if plain(column) in map(plain, row)]


def _fit(rows: Rows, column: str) -> tuple[bool, int]:
    """The right delimiter shows the column's name, and cuts the most rows alike."""
    widths, named = [len(row) for row in rows if any(row)] or [0], _naming(rows, column)
    cuts = mode(widths) > 1 and not (named and len(named[0]) == 1)
    return bool(named), widths.count(mode(widths)) if cuts else 0


def _header(path: Path, rows: Rows, column: str, header: bool | str) -> tuple[list[str], int]:
    """The columns' names, and the number of rows down to them."""
    named = max(_naming(rows, column), key=_filled, default=[])
    least = _filled(named) or max(map(_filled, rows)) // 2 + 1  # a title has fewer cells
    first = next(row for row in rows if _filled(row) >= least)
    positions = [str(i) for i in range(mode(len(row) for row in rows if any(row)))]
    # One word among numbers may be a slip in a row of values, unless the row has the label's name.
    likely = named or (first if column in first or not any(map(_NUMERIC.fullmatch, first)) else [])
    if header and likely and "name" in _kinds(likely, rows):
        return likely, rows.index(likely) + 1
    kinds = dict(zip(map(plain, first), _kinds(first, rows), strict=True))
    if header == "auto" and list(filter(None, first)) == positions[: _filled(first)]:
        log.warning(f"{path}: row 1 is taken for pandas' header. If it isn't, set data.header.")
        header = True
    by_name = not _NUMERIC.fullmatch(column) and kinds.get(plain(column)) != "value"
    if header is True or (header and by_name):
        return first, rows.index(first) + 1
    if header and (named or set(kinds.values()) != {"value"}):
        raise UsageError(
            f"{path}: is {first[:8]} a header? If so, set data.header=true. If not, set "
            "data.header=false, and give columns by their position from 0, as in data.label=2."
        )
    comments = itertools.takewhile(lambda row: re.match("(?i)#(?!n/a$)", str(*row[:1])), rows)
    return positions, len(list(comments))


def _kinds(row: list[str], rows: Rows) -> Iterable[str]:
    """For each cell, whether its column shows it to be a name or a value, or leaves it unsure."""
    below = [other for other in rows[rows.index(row) :] if other != row]
    for i, cell in enumerate(row):
        cells = [other[i] for other in below if other[i:] and other[i].lower() not in MISSING]
        if cell.lower() in NO_NUMBER or cell in cells or _NUMERIC.fullmatch(cell):
            yield "value"
        else:
            yield "name" if 2 * _filled(map(_NUMERIC.fullmatch, cells)) > len(cells) else "unsure"


def _filled(cells: Iterable[Any]) -> int:
    return sum(map(bool, cells))


def _number_types(names: list[str], body: Rows, delimiter: str, words: list[str]) -> dict[int, Any]:
    """The columns that Arrow can convert as it reads, which takes far less time and memory."""
    top = "\n".join(itertools.chain(*body))
    shows_point = delimiter == "," or re.search(r"(?m)^-?0\.\d+$|^-?\d+\.(\d\d?|\d{4,})$", top)
    point = shows_point and not re.search(r"\d,\d", top)  # else 1.250 may be over a thousand
    number = re.compile(r"-?[\d.]+([eE][-+]?\d+)?" if point else r"-?\d+")
    kept, types = set(map(plain, words)), {}
    for i, (name, *cells) in enumerate(zip(names, *body, strict=False)):
        is_kept = not name or kept & {plain(name), str(i), str(i - len(names))}
        if not is_kept and all(number.fullmatch(c) or c.lower() in MISSING for c in cells):
            types[i] = pa.float64() if point else pa.int64()
    return types


def _parse(
    source: Any, names: list[str], skip: int, types: dict[int, Any], delimiter: str, encoding: str
) -> pa.Table:
    schema = {str(i): types.get(i, pa.string()) for i in range(len(names))}
    block = max(2**18, 2**10 * len(names))  # a block holds whole rows, and costs time a column
    batches = pa.csv.open_csv(
        source,
        pa.csv.ReadOptions(
            use_threads=False,
            block_size=block,
            skip_rows_after_names=skip,
            column_names=schema,
            encoding=encoding,
        ),
        pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
        pa.csv.ConvertOptions(column_types=schema, null_values=[*MISSING, "NA", "N/A", "NULL"]),
    )
    # A column of numbers grows in one piece, which the system gets back once it is encoded.
    parts: list[Any] = [bytearray() if i in types else [] for i in range(len(names))]
    for batch in batches:
        for i, cells in enumerate(batch.columns):
            parts[i].extend(cells.to_numpy(False).astype(float).data if i in types else [cells])
    columns = [
        pa.array(np.frombuffer(part), from_pandas=True)
        if i in types
        else pa.chunked_array(part, "utf8")
        for i, part in enumerate(parts)
    ]
    return pa.table(columns, names)


def _ends_in_quote(path: Path) -> bool:
    with opened(path) as file:
        file.seek(max(0, file.seek(0, io.SEEK_END) - 2**16))
        return file.read().rpartition(b"\n")[2].count(b'"') % 2 == 1


def _without_blanks(path: Path, table: pa.Table, skip: int) -> tuple[pa.Table, np.ndarray]:
    """Also without repeats of the header, as in files that were joined by cat."""
    names, columns = table.column_names, table.columns
    blank, repeats = np.ones(len(table), bool), np.full(len(table), skip > 0)
    for i, name in enumerate(names):
        if columns[i].type == pa.string():
            columns[i] = pc.utf8_trim_whitespace(columns[i])
            blank &= pc.equal(columns[i], "").to_numpy()
            repeats &= pc.equal(columns[i], name).to_numpy()
        else:
            blank &= columns[i].is_null().to_numpy()
            repeats[:] = False
    table, kept = pa.table(columns, names), ~(blank | repeats)
    if left := (~kept).sum():
        log.info(f"{path}: leaving out {left:,} rows that have no value or repeat the header.")
    return table if kept.all() else table.filter(kept), np.flatnonzero(kept) + skip + 1


def _tidied(path: Path, lines: Iterable[str], delimiter: str, skip: int, width: int) -> Any:
    """Arrow takes no short rows or spaces around cells, and lets an open quote swallow rows."""
    lines = (
        re.sub(rf'(?<=") +(?=[{delimiter}\n])|\x1a$', "", line) for line in filter(None, lines)
    )
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    writer, row = csv.writer(out := io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")), skip
    try:
        for row, cells in enumerate(itertools.islice(reader, skip, None), skip + 1):
            if "".join(cells[width:]).strip():
                raise UsageError(
                    f"{path}, row {row}, has {len(cells)} cells, and the first has {width}. "
                    f"A cell with {delimiter!r} in it needs quotes."
                )
            more = list(filter(str.strip, "".join(cells[-1:]).split("\n")[1:]))
            if width > 2 and {line.count(delimiter) for line in more[:-1] or more} == {width - 1}:
                raise UsageError(f"{path}, row {row}, runs on. Is a quote left open?")
            writer.writerow(cells[:width] + [""] * (width - len(cells)))
    except csv.Error as error:
        raise UsageError(f"{path}, row {row + 1}: {error}. Is a quote left open?") from None
    out.seek(0)
    return out.detach()
