"""The records in JSONL, JSON and Parquet files, read a few at a time."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainkeel import UsageError
from trainkeel.data.readers.decoding import encodings, is_jsonl, opened, read_text

log = logging.getLogger(__name__)

PARQUET_ROWS = 64  # that are in memory at a time
LARGEST_METADATA = 2**20
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\ufeff]*")


class Place(NamedTuple):
    file: Path
    number: int

    def __str__(self) -> str:
        unit = "record" if is_json(self.file) or is_parquet(self.file) else "line"
        return f"{unit} {self.number}"


def is_json(file: Path) -> bool:
    return file.name.lower().removesuffix(".gz").endswith(".json")


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"


def has_records(file: Path) -> bool:
    return is_jsonl(file) or is_json(file) or is_parquet(file)


def record_files(files: list[Path]) -> list[Path]:
    """Leaves out what lies beside the records in a folder, such as a README or a manifest."""
    named = [file for file in files if has_records(file)]
    found = [file for file in named if not is_one_object(file)] or named or files
    if left := sorted({*files} - {*found}):
        log.warning(f"Leaving out {len(left):,} files that hold no records, such as {left[0]}.")
    return found


def is_one_object(file: Path) -> bool:
    """Returns whether it is like the dataset_info.json that describes a data set."""
    if is_json(file):
        with suppress(ValueError, OSError, EOFError), opened(file) as content:
            return isinstance(json.loads(content.read(LARGEST_METADATA)), dict)
    return False


def encodings_of(files: list[Path], given: str | None, learnt: dict[str, Any]) -> list[str]:
    """Returns each file's encoding. Parquet's is always UTF-8."""
    texts = [file for file in files if not is_parquet(file)]
    names = iter(encodings(texts, given, learnt) if texts else [])
    return ["utf-8" if is_parquet(file) else next(names) for file in files]


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turns a ValueError about a record into a message that names its place."""
    try:
        yield
    except UnicodeEncodeError as error:
        character = ascii(error.object[error.start])
        raise UsageError(f"{where}: {character} is half of a character. Remove it.") from None
    except ValueError as error:
        raise UsageError(f"{where}: {str(error).rstrip('.')}.") from None


def read_records(
    file: Path, encoding: str, column: str | None = None
) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Yields each record with its place. With `column`, other fields may be left out."""
    if is_parquet(file):
        values: Iterator[tuple[int, Any]] = enumerate(_parquet_rows(file, column), 1)
    elif is_json(file) or re.match(r"\s*\[", next(read_text(file, encoding), "")):
        values = enumerate(_json_values(file, encoding), 1)
    else:
        values = _json_lines(file, encoding)
    for number, value in values:
        if not isinstance(value, dict):
            raise UsageError(
                f"{file}, {Place(file, number)}: it isn't a JSON object. Write one object a line, "
                "or an array of objects."
            )
        yield Place(file, number), value


def _json_lines(file: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(file, encoding), 1):
        if line := line.lstrip("\ufeff").rstrip():  # files that were joined each bring their mark
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise UsageError(
                    f"{file}, line {number}, isn't JSON ({error.msg} at column {error.colno}). "
                    "Write one object a line, or name the file .json if its objects span lines."
                ) from None


def _lines(file: Path, encoding: str) -> Iterator[str]:
    parts: list[str] = []
    for piece in read_text(file, encoding):
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*parts, end])
            parts = []
        parts.append(rest)
    yield "".join(parts)


def _json_values(file: Path, encoding: str) -> Iterator[Any]:
    """Yields the items of an array, or objects that follow one another."""
    pieces, decoder = read_text(file, encoding), json.JSONDecoder()
    text, start, line, depth, is_whole = "", 0, 1, 0, False
    while True:
        between = _BETWEEN_RECORDS.match(text, start)[0]  # type: ignore[index]
        start, depth = start + len(between), depth + between.count("[") - between.count("]")
        if is_whole and start == len(text) and not depth:
            return
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # If the text only stops short, the error is in its last few characters or last string.
            if is_whole or (error.pos < len(text) - 16 and "Unterminated" not in error.msg):
                raise UsageError(
                    f"{file}, line {line + error.lineno - 1}, isn't JSON ({error.msg}). Write an "
                    "array of objects, or one object a line."
                ) from None
            line, text, start = line + text.count("\n", 0, start), text[start:], 0
            wanted = 2 * len(text)  # so that a long record is parsed only a few times
            while len(text) <= wanted and not is_whole:
                text += (piece := next(pieces, ""))
                is_whole = not piece
        else:
            yield value


def _parquet_rows(file: Path, column: str | None) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UsageError(f"Reading {file} needs pyarrow. Run: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            columns = [column] if column in table.schema_arrow.names else None
            for batch in table.iter_batches(PARQUET_ROWS, columns=columns, use_threads=False):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    yield {name: _without_nulls(value) for name, value in row.items()}
    except (OSError, KeyError, pyarrow.ArrowException) as error:
        raise UsageError(f"Can't read {file} as Parquet: {error}") from None


def _without_nulls(value: Any) -> Any:
    """In Parquet, an object has the keys of all the others in its column, with nulls for values."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
