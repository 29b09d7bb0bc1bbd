"""A table's files as named columns, each cell of which knows its file and row."""

import functools
import logging
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.data.readers.decoding import encodings, is_gzip, is_jsonl, opened, read_text
from trainkeel.data.readers.delimited import plain, read_delimited

log = logging.getLogger(__name__)

MOST_TEXT_BYTES = 2**29
MOST_CELLS = 100_000_000
_TOO_LARGE = "A table is held in memory: save it as .npy files, and use data=arrays."


@dataclass
class Sheet:
    path: Path
    names: list[str]  # by position in the file, which counts columns that are left out
    columns: dict[str, Any]  # Arrow arrays
    rows: np.ndarray  # each row's number, as a spreadsheet would show it
    files: np.ndarray  # and its file
    delimiter: str = ","

    def find(self, name: str, key: str) -> str:
        """The column's name as this file writes it, from a name or a position."""
        same = [name] if name in self.columns else self._by_plain_name.get(plain(name), [])
        if not same and re.fullmatch(r"-?[0-9]+", name):
            same = [found for found in self.names[int(name) :][:1] if found in self.columns]
        if len(same) == 1:
            return same[0]
        if same:
            raise UsageError(f"{self.path}: the column {name!r} ({key}) could be any of {same}.")
        raise UsageError(
            f"{self.path} has no column {name!r} ({key}). {did_you_mean(name, self.names[:100])} "
            "If its first row is mistaken, set data.header. Positions count from 0."
        )

    @functools.cached_property
    def _by_plain_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.columns:
            found.setdefault(plain(name), []).append(name)
        return found

    def at(self, column: str, index: int) -> str:
        return f"{self.files[index]}, row {self.rows[index]}, column {column!r}"

    def keep(self, mask: np.ndarray) -> None:
        self.rows, self.files = self.rows[mask], self.files[mask]
        for name, column in self.columns.items():
            self.columns[name] = column.filter(mask)


def read_table(
    files: Path | list[Path],
    column: str,
    encoding: str | None = None,
    header: bool | str = "auto",
    words: list[str] | None = None,
) -> Sheet:
    """`column` helps to find the header. With `words`, other CSV columns may come as numbers."""
    files = [files] if isinstance(files, Path) else files
    files = [file for file in files if not re.match("_|README", file.name)] or files  # _SUCCESS
    sheets, used = [], 0.0
    try:
        for path in files:
            if (used := used + _share_of_limit(path)) > 1:
                limit = f"{MOST_TEXT_BYTES >> 20} MiB of text, or {MOST_CELLS:,} Parquet cells"
                raise UsageError(f"{path} takes the table past {limit}. {_TOO_LARGE}")
        for path in files:
            sheets.append(_read(path, column, encoding, header, words))
        whole = sheets[0] if len(sheets) == 1 else _joined(sheets)
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UsageError(f"Can't read {path}: {error}") from None
    if not len(whole.rows):
        raise UsageError(f"{path} has a header, but no rows.")
    return whole


def _magic(path: Path) -> bytes:
    with opened(path) as file:
        return file.read(4)


def _share_of_limit(path: Path) -> float:
    if _magic(path) == b"PAR1":
        about = pq.read_metadata(path)
        groups = map(about.row_group, range(about.num_row_groups))
        counts = (group.column(i).num_values for group in groups for i in range(group.num_columns))
        return sum(counts) / MOST_CELLS
    with opened(path) as file:  # gzip stops at its end, where a plain file would seek past it
        size = file.seek(MOST_TEXT_BYTES + 1) if is_gzip(path) else path.stat().st_size
    return size / MOST_TEXT_BYTES


def _read(path: Path, column: str, encoding: str | None, *more: Any) -> Sheet:
    if _magic(path) in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{path} is a workbook or a zip file. Save the table as CSV.")
    if _magic(path) == b"PAR1":
        table = pq.ParquetFile(path).read()
        rows, delimiter = np.arange(1, len(table) + 1), ","
    elif is_jsonl(path) or path.name.endswith((".json", ".json.gz")):
        text = re.sub(
            r'": *NaN\b', '": null', "".join(read_text(path, *encodings([path], encoding, {})))
        )  # Python's gap
        table = pa.json.read_json(pa.BufferReader(text.encode()))
        rows, delimiter = np.arange(1, len(table) + 1), ","
    else:
        table, rows, delimiter = read_delimited(
            path, column, *encodings([path], encoding, {}), *more
        )
    names, files = [name.strip() for name in table.column_names], np.array(path)
    columns = _named(path, names, table.columns, rows)
    return Sheet(path, names, columns, rows, np.broadcast_to(files, len(rows)), delimiter)


def _named(path: Path, names: list[str], columns: list[Any], rows: np.ndarray) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for number, (name, column) in enumerate(zip(names, columns, strict=True), 1):
        if name in named:
            raise UsageError(f"{path} has two columns named {name!r}. Rename one.")
        if name and not re.fullmatch(r"Unnamed: 0|__index_level_\d__", name):  # pandas' numbers
            named[name] = column
        elif name or (number == 1 and _is_index(column)):
            log.info(f"{path}: leaving out column {number}, which only names the rows.")
        elif (filled := pc.index(pc.not_equal(column, ""), True).as_py()) >= 0:
            raise UsageError(
                f"{path}, row {rows[filled]}, has a value in column {number}, which has no name."
            )
    return named


def _is_index(column: Any) -> bool:
    """Names of rows, or their numbers, which repeat in tables that pandas has joined."""
    return len(column.unique()) == len(column) or pc.all(pc.ascii_is_decimal(column)).as_py()


def _joined(shards: list[Sheet]) -> Sheet:
    first, columns = shards[0], {}
    for shard in shards:
        for name in shard.columns:
            first.find(name, f"in {shard.path.name}")
    for name in first.columns:
        parts = [shard.columns[shard.find(name, f"in {first.path.name}")] for shard in shards]
        kind = parts[0].type if len({part.type for part in parts}) == 1 else pa.string()
        columns[name] = pa.chunked_array([c for p in parts for c in p.cast(kind).chunks], kind)
    rows, files = (np.concatenate([vars(s)[key] for s in shards]) for key in ("rows", "files"))
    return Sheet(first.path.parent, first.names, columns, rows, files, first.delimiter)
