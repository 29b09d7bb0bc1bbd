"""A table's files as named Arrow columns, in which each cell knows its file and row.

CSV and its kin, JSONL and Parquet are read. coding.py decides what the cells mean.
"""

import collections
import csv
import functools
import io
import itertools
import logging
import mmap
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.data.readers.decoding import is_gzip, is_jsonl, open_text, opened, read_text

log = logging.getLogger(__name__)

MOST_TEXT_BYTES = 2**29
MOST_CELLS = 100_000_000
MISSING = {"", "nan", "#n/a", "null", "na", "n/a", "?"}
NO_NUMBER = MISSING | {"none", "-"}  # among words, these two are categories
UNNAMED = "(unnamed)"  # ends the name that is given to a column with an empty header
_NUMERIC = re.compile(r"[-+\u2212.,]*\d[-+\d.,e\s']*|true|false", re.IGNORECASE)
_OPEN_QUOTE = "Is a quote left open? If quotes are just part of the text, set data.quoting=false."
Rows = list[list[str]]


@dataclass
class Options:
    """What is known about a file before it is opened."""

    column: str  # a name or a position, which helps to find the delimiter and the header
    encoding: Callable[[Path], str]
    header: bool | str
    quoting: bool | str
    labelled: bool
    words: list[str] | None = None  # if given, the other columns may be parsed as numbers
    delimiters: str = "\t;|, "


@dataclass
class Sheet:
    path: Path
    names: list[str]  # by position in the file, which counts columns that are left out
    columns: dict[str, Any]  # Arrow arrays
    rows: np.ndarray  # each row's number, as a spreadsheet would show it
    files: np.ndarray  # and its file
    delimiter: str = ","
    header: bool = True
    decimal: str | None = None  # "." if Arrow has parsed numbers with that mark

    def matches(self, name: str, by_position: bool = True) -> list[str]:
        """Returns the names, as this file spells them, that a name or a position may stand for."""
        same = [name] if name in self.columns else self._by_plain_name.get(_plain(name), [])
        if not same and by_position and re.fullmatch(r"-?[0-9]+", name):
            return [found for found in self.names[int(name) :][:1] if found in self.columns]
        return same

    def find(self, wanted: dict[str, str], by_position: bool = True) -> dict[str, str]:
        """Returns each column's name in this file. `wanted` maps names to who asks for them."""
        found = {name: self.matches(name, by_position) for name in wanted}
        for name, same in found.items():
            if len(same) > 1:
                raise UsageError(f"{self.path}: {name!r} ({wanted[name]}) could be any of {same}.")
        if absent := [name for name in wanted if not found[name]]:
            listed = " or ".join(f"{name!r} ({wanted[name]})" for name in absent[:50])
            fix = "If its first row is mistaken, set data.header. Positions count from 0."
            raise UsageError(
                f"{self.path} has no column {listed}. {did_you_mean(absent[0], self.names[:100])} "
                + ("For a gap, give the key with null." if is_jsonl(self.path) else fix)
            )
        return {name: same[0] for name, same in found.items()}

    @functools.cached_property
    def _by_plain_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.columns:
            found.setdefault(_plain(name), []).append(name)
        return found

    def at(self, column: str, index: int) -> str:
        return f"{self.files[index]}, row {self.rows[index]}, column {column!r}"

    def spread_vectors(self, but: Collection[str]) -> None:
        """A column of lists of one length becomes NAME[0], NAME[1] and so on."""
        for name, column in list(self.columns.items()):
            if hasattr(column.type, "value_field") and name not in but:
                lengths = pc.list_value_length(column).drop_null().unique().to_pylist()
                if len(lengths) == 1:
                    del self.columns[name]
                    for i in range(lengths[0]):
                        self.columns[f"{name}[{i}]"] = pc.list_element(column, i)

    def keep(self, mask: np.ndarray) -> None:
        self.rows, self.files = self.rows[mask], self.files[mask]
        for name, column in self.columns.items():
            self.columns[name] = column.filter(mask)


def read_sheet(files: list[Path], options: Options) -> Sheet:
    shards, used = [], 0.0
    try:
        for path in files:
            if (used := used + _share_of_limit(path)) > 1:
                raise UsageError(
                    f"{path} takes the table past {MOST_TEXT_BYTES >> 20} MiB of text, or "
                    f"{MOST_CELLS:,} Parquet cells. A table is held in memory: save it as .npy "
                    "files, and use data=arrays."
                )
        for path in files:
            shards.append(_read(path, options))
        sheet = shards[0] if len(shards) == 1 else _joined(shards)
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UsageError(f"Can't read {path}: {error}") from None
    if not len(sheet.rows):
        raise UsageError(f"{path} has a header, but no rows.")
    return sheet


def is_table(file: Path) -> bool:
    return not re.match("_|README", file.name)  # such as Spark's _SUCCESS


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """As `map`, a few items ahead. Arrow and NumPy release the GIL while they work."""
    with ThreadPoolExecutor(3) as pool:
        started: collections.deque = collections.deque()
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > 3:
                yield started.popleft().result()
        yield from (future.result() for future in started)


def first_true(mask: Any) -> int | None:
    return row if (row := pc.index(mask, True).as_py()) >= 0 else None


def _plain(name: str) -> str:
    """Drops what people vary in a column's name: case, spaces, underscores and NumPy's #."""
    return re.sub(r"^#|[\s_\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def _magic(path: Path) -> bytes:
    with opened(path) as file:
        return file.read(4)


def _share_of_limit(path: Path) -> float:
    if _magic(path) == b"PAR1":
        about = pq.read_metadata(path)
        groups = map(about.row_group, range(about.num_row_groups))
        counts = (group.column(i).num_values for group in groups for i in range(group.num_columns))
        return sum(counts) / MOST_CELLS
    return _text_bytes(path) / MOST_TEXT_BYTES


def _text_bytes(path: Path) -> int:
    with opened(path) as file:  # gzip stops at its end, where a plain file would seek past it
        return file.seek(MOST_TEXT_BYTES + 1) if is_gzip(path) else path.stat().st_size


def _read(path: Path, options: Options) -> Sheet:
    if (magic := _magic(path)) in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{path} is a workbook or a zip file. Save the table as CSV.")
    if magic == b"PAR1":
        table = pq.ParquetFile(path).read()
    elif is_jsonl(path) or path.name.endswith((".json", ".json.gz")):
        table = _read_jsonl(path, options.encoding(path))
    else:
        with open_text(path, options.encoding(path)) as file:
            return _Delimited(path, file, options).sheet()
    return _named(path, table, np.arange(1, len(table) + 1))


def _read_jsonl(path: Path, encoding: str) -> pa.Table:
    text = "".join(read_text(path, encoding))
    content = re.sub(r'(?<!\\)": *NaN\b', '": null', text).encode()  # how Python writes a gap
    table = pa.json.read_json(pa.BufferReader(content))
    # Arrow makes timestamps of strings if all of a column's are dates. They stay as written.
    if dates := {f.name: pa.string() for f in table.schema if pa.types.is_timestamp(f.type)}:
        options = pa.json.ParseOptions(explicit_schema=pa.schema(dates))
        again = pa.json.read_json(pa.BufferReader(content), parse_options=options)
        return again.select(table.column_names)
    return table


def _named(path: Path, table: pa.Table, rows: np.ndarray, *more: Any) -> Sheet:
    """Leaves out empty columns that have no name."""
    names, columns = [name.strip() for name in table.column_names], {}
    for i, (name, column) in enumerate(zip(names, table.columns, strict=True)):
        if name in columns:
            raise UsageError(f"{path} has two columns named {name!r}. Rename one.")
        if name or first_true(pc.not_equal(column, "")) is not None:
            names[i] = name or f"{i} {UNNAMED}"
            columns[names[i]] = column
    return Sheet(path, names, columns, rows, np.broadcast_to(np.array(path), len(rows)), *more)


def _joined(shards: list[Sheet]) -> Sheet:
    first = shards[0]
    parts: dict[str, list[Any]] = {name: [] for name in first.columns}
    for shard in shards:
        first.find(dict.fromkeys(shard.columns, f"in {shard.path.name}"))
        for name, own in shard.find(dict.fromkeys(parts, f"in {first.path.name}")).items():
            parts[name].append(shard.columns[own])
    for name, found in parts.items():
        kind = found[0].type if len({part.type for part in found}) == 1 else pa.string()
        chunks = [chunk for part in found for chunk in part.cast(kind).chunks]
        first.columns[name] = pa.chunked_array(chunks, kind)
    first.rows = np.concatenate([shard.rows for shard in shards])
    first.files = np.concatenate([shard.files for shard in shards])
    first.path = first.path.parent
    first.decimal = first.decimal if all(shard.decimal for shard in shards) else None
    return first


class _Delimited:
    """CSV and its kin. The first lines tell the delimiter and the header, and Arrow parses."""

    def __init__(self, path: Path, file: Any, options: Options) -> None:
        self.path, self.file, self.options = path, file, options
        self.quote = '"' if options.quoting else None
        self.lines = [self._rewind(), *file.readlines(2**16), file.readline()]
        splits = {delimiter: self._split(delimiter) for delimiter in options.delimiters}
        self.delimiter = max(splits, key=lambda delimiter: _fit(splits[delimiter], options.column))
        if not any(map(any, rows := splits[self.delimiter])):
            raise UsageError(f"{path} is empty.")
        self.names, self.skip, self.header = _header(path, rows, options.column, options.header)
        self.top = [row for row in rows[self.skip :] if any(row)]
        if (self.names[0], self.delimiter) == ("#", " "):  # as numpy.savetxt begins a header
            del self.names[0]
        widths = {len(row) for row in self.top if row[-1]}
        if self.delimiter != "," and widths == {len(self.names) + 1}:
            self.names.insert(0, "")  # R gives its rows' names no cell in the header

    def sheet(self) -> Sheet:
        table = self._parse_if_regular(types := self._number_types())
        if table is None and types:  # a later row has more than a plain number
            table = self._parse_if_regular(types := {})
        if table is None:
            tidied, self.quote = self._tidied().encode(), '"'
            table = self._parse([(tidied, 0)], {})
        table, kept = _without_blanks(self.path, table, self.header)
        decimal = "." if pa.float64() in types.values() else None
        return _named(self.path, table, kept + self.skip + 1, self.delimiter, self.header, decimal)

    def _rewind(self) -> str:
        """Returns the first line."""
        self.file.seek(0)
        return self.file.readline().lstrip("\ufeff")

    def _split(self, delimiter: str) -> Rows:
        rows: Rows = []
        with suppress(csv.Error):
            for cells in csv.reader(self.lines, **self._dialect(delimiter)):
                rows.append([cell.strip() for cell in cells])
        return rows

    def _dialect(self, delimiter: str) -> dict[str, Any]:
        return {"delimiter": delimiter, "quotechar": self.quote, "skipinitialspace": True}

    def _number_types(self) -> dict[int, Any]:
        """Returns the columns that Arrow can convert as it reads, which saves time and memory."""
        if self.options.words is None:
            return {}
        top = "\n".join(itertools.chain(*self.top))
        shown = self.delimiter == "," or re.search(r"(?m)^-?0\.\d+$|^-?\d+\.(\d\d?|\d{4,})$", top)
        point = shown and not re.search(r"\d,\d", top)  # else 1.250 may be over a thousand
        number = re.compile(r"-?[\d.]+([eE][-+]?\d+)?" if point else r"-?\d+")
        words, types = set(map(_plain, self.options.words)), {}
        for i, (name, *cells) in enumerate(zip(self.names, *self.top, strict=False)):
            is_word = not name or words & {_plain(name), str(i), str(i - len(self.names))}
            if not is_word and all(number.fullmatch(c) or c.lower() in MISSING for c in cells):
                types[i] = pa.float64() if point else pa.int64()
        return types

    def _parse_if_regular(self, types: dict[int, Any]) -> pa.Table | None:
        """Returns None if Arrow fails, or may have misread a quote or a decimal mark."""

        def pieces() -> Iterator[tuple[bytes, int]]:
            is_utf8 = self.file.encoding == "utf-8"  # as Arrow needs it, so it isn't decoded
            source, skip = self.file.buffer if is_utf8 else self.file, self.skip
            size = max(2**20, 2**10 * len(self.names))  # each piece costs time for each column
            source.seek(0)
            while piece := source.read(size) + source.readline():
                piece = piece if is_utf8 else piece.encode()
                # With a last line end, a quote that is left open shows in its cell.
                yield piece if piece.endswith(b"\n") else piece + b"\n", skip
                skip = 0

        try:
            table = self._parse(pieces(), types)
        except pa.ArrowInvalid:
            return None
        odd = '^ +"|[\r\n\x1a]' + (r"|^[-+\d. ]*\d,\d+ *$" if types else "")
        texts = (cells for cells in table.columns if cells.type == pa.string())
        is_odd = any(pc.any(pc.match_substring_regex(cells, odd)).as_py() for cells in texts)
        return None if is_odd else table

    def _parse(self, pieces: Iterable[tuple[bytes, int]], types: dict[int, Any]) -> pa.Table:
        """Each piece is whole lines, with the number of rows to skip."""
        schema = {str(i): types.get(i, pa.string()) for i in range(len(self.names))}
        gaps = [*MISSING, "NA", "N/A", "NULL"]
        converting = pa.csv.ConvertOptions(column_types=schema, null_values=gaps)

        def parse(piece: tuple[bytes, int]) -> pa.Table:
            reading = pa.csv.ReadOptions(use_threads=False, column_names=schema)
            content, reading.skip_rows_after_names = piece
            parsing = pa.csv.ParseOptions(delimiter=self.delimiter, quote_char=self.quote or False)
            parsing.ignore_empty_lines = False
            parsing.newlines_in_values = piece[1] > 0  # in one block, only skipping needs it
            reading.block_size = len(content) + 1
            return pa.csv.read_csv(pa.BufferReader(content), reading, parsing, converting)

        # Each column of numbers has a memory map, which takes only the pages that are written,
        # and gives them back once it is encoded. The heap would keep them.
        room = 8 * (_text_bytes(self.path) // len(schema) + 1)  # a cell takes a byte or more
        numbers = {i: mmap.mmap(-1, room, mmap.MAP_PRIVATE) for i in types}
        texts: list[list[Any]] = [[] for _ in schema]
        for table in in_threads(parse, pieces):
            for i, cells in enumerate(table.columns):
                if i in numbers:
                    numbers[i].write(cells.to_numpy().astype(float, copy=False).data)
                else:
                    texts[i] += cells.chunks
        columns = [pa.chunked_array(chunks, "utf8") for chunks in texts]
        for i, held in numbers.items():
            columns[i] = pa.array(np.frombuffer(held, count=held.tell() // 8))
        return pa.table(columns, self.names)

    def _tidied(self) -> str:
        """Arrow takes no short rows or spaces around quotes, and lets a quote swallow rows."""
        spaces = re.compile(rf'(?<!")((?:"")*") +(?=[{self.delimiter}\n])|\x1a$')
        lines = (spaces.sub(r"\1", line) for line in itertools.chain([self._rewind()], self.file))
        reader = csv.reader(filter(None, lines), strict=True, **self._dialect(self.delimiter))
        writer = csv.writer(out := io.StringIO(newline=""), delimiter=self.delimiter)
        row, width = self.skip, len(self.names)
        try:
            for row, cells in enumerate(itertools.islice(reader, self.skip, None), self.skip + 1):
                if "".join(cells[width:]).strip():
                    raise UsageError(
                        f"{self.path}, row {row}, has {len(cells)} cells, and the first has "
                        f"{width}. A cell with {self.delimiter!r} in it needs quotes."
                    )
                if self.options.quoting == "auto" and self._swallows_rows(cells):
                    raise UsageError(
                        f"{self.path}, row {row}, runs on over lines that look like rows. "
                        f"{_OPEN_QUOTE} If they really are one cell, set data.quoting=true."
                    )
                writer.writerow(cells[:width] + [""] * (width - len(cells)))
        except csv.Error as error:
            raise UsageError(f"{self.path}, row {row + 1}: {error}. {_OPEN_QUOTE}") from None
        return out.getvalue() or "\n"

    def _swallows_rows(self, cells: list[str]) -> bool:
        """Whether each line of a row has a row's width, or begins or ends as other rows do."""
        lines = filter(str.strip, self.delimiter.join(cells).split("\n"))
        rows, width = [line.split(self.delimiter) for line in lines], len(self.names)
        if len(rows) < 2 or width < 2 or min(map(len, rows)) < width:
            return False
        # Prose has commas, so the width alone tells little. But with no labels, it is all there is.
        telling = self.delimiter == "\t" or (width > 2 and "\n" in cells[-1])
        telling |= not self.options.labelled
        return (telling and max(map(len, rows)) == width) or any(
            {row[end].strip() for row in rows} <= {row[end] for row in self.top} for end in (0, -1)
        )


def _naming(rows: Rows, column: str) -> Rows:
    """Returns any of the first rows that have this name. A position isn't looked for."""
    if _NUMERIC.fullmatch(column):
        return []
    name = _plain(column)  # whole rows are searched first, which is quicker
    return [row for row in rows[:51] if name in _plain("".join(row)) and name in map(_plain, row)]


def _fit(rows: Rows, column: str) -> tuple[bool, int]:
    """The right delimiter shows the column's name, and cuts the most rows alike."""
    widths, named = [len(row) for row in rows if any(row)] or [0], _naming(rows, column)
    cuts = mode(widths) > 1 and not (named and len(named[0]) == 1)
    return bool(named), widths.count(mode(widths)) if cuts else 0


def _header(path: Path, rows: Rows, column: str, header: bool | str) -> tuple[list[str], int, bool]:
    """Returns the columns' names, the number of rows above the data, and whether one names them."""
    named = max(_naming(rows, column), key=_filled, default=[])
    least = _filled(named) or max(map(_filled, rows)) // 2 + 1  # a title has fewer cells
    first = next(row for row in rows if _filled(row) >= least)
    positions = [str(i) for i in range(mode(len(row) for row in rows if any(row)))]
    # One word among numbers may be a slip in a row of values, unless the row has the label's name.
    likely = named or (first if column in first or not any(map(_NUMERIC.fullmatch, first)) else [])
    if header and likely and "name" in _kinds(likely, rows):
        return likely, rows.index(likely) + 1, True
    kinds = list(_kinds(first, rows))
    if header == "auto" and list(filter(None, first)) == positions[: _filled(first)]:
        log.warning(f"{path}: row 1 is taken for pandas' header. If it isn't, set data.header.")
        header = True
    by_position = re.fullmatch(r"-?[0-9]+", column)
    own_kind = dict(zip(map(_plain, first), kinds, strict=True)).get(_plain(column))
    if header is True or (header and not by_position and own_kind in (None, "name", "unsure")):
        return first, rows.index(first) + 1, True
    label_repeats = by_position and kinds[int(column) :][:1] == ["repeated"]
    if header and (named or "name" in kinds or ("unsure" in kinds and not label_repeats)):
        raise UsageError(
            f"{path}: is {first[:8]} a header? If so, set data.header=true. If not, set "
            "data.header=false, and give columns by their position from 0, as in data.label=2."
        )

    def is_comment(row: list[str]) -> bool:  # and not #N/A, or a text that begins with a hashtag
        start = "".join(row[:1])
        return start.startswith("# " if len(row) == len(positions) else "#")

    return positions, len(list(itertools.takewhile(is_comment, rows))), False


def _kinds(row: list[str], rows: Rows) -> Iterable[str]:
    """Tells for each cell whether its column shows it to be a name or a value."""
    below = [other for other in rows[rows.index(row) :] if other != row]
    for i, cell in enumerate(row):
        cells = [other[i] for other in below if other[i:] and other[i].lower() not in MISSING]
        if cell in cells:
            yield "repeated"
        elif cell.lower() in NO_NUMBER or _NUMERIC.fullmatch(cell):
            yield "value"
        else:
            yield "name" if 2 * _filled(map(_NUMERIC.fullmatch, cells)) > len(cells) else "unsure"


def _filled(cells: Iterable[Any]) -> int:
    return sum(map(bool, cells))


def _without_blanks(path: Path, table: pa.Table, header: bool) -> tuple[pa.Table, np.ndarray]:
    """Drops empty rows, and repeats of the header, as cat leaves. Also returns the rows kept."""
    names, columns = table.column_names, table.columns
    blank, repeats = np.ones(len(table), bool), np.full(len(table), header and len(names) > 1)
    for i, name in enumerate(names):
        if columns[i].type == pa.string():
            columns[i] = pc.utf8_trim_whitespace(columns[i])
            blank &= pc.equal(columns[i], "").to_numpy()
            repeats &= pc.equal(columns[i], name).to_numpy()
        else:
            blank &= np.isnan(columns[i].to_numpy()) if blank.any() else False
            repeats[:] = False
    table, kept = pa.table(columns, names), ~(blank | repeats)
    if left := (~kept).sum():
        log.info(f"{path}: leaving out {left:,} rows that have no value or repeat the header.")
    return table if kept.all() else table.filter(kept), np.flatnonzero(kept)
