"""The text in a file, gzipped or not."""

import gzip
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from trainkeel.base.errors import UsageError

log = logging.getLogger(__name__)

PIECE = 2**16
_ENCODINGS = ("cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text in pieces, with no byte order mark, and every line ending in a line feed."""
    with open_text(path, encoding) as file:
        piece = file.read(PIECE).lstrip("\ufeff")
        while piece:
            if "\0" in piece:
                raise UnicodeError("it has a zero byte")
            yield piece
            piece = file.read(PIECE)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[Any]:
    try:
        with opened(path, "rt", encoding or _encoding(path)) as file:
            yield file
    except (UnicodeError, LookupError) as error:
        mend = "If it is text, save it as UTF-8, or set data.encoding, as in cp1251."
        raise UsageError(f"Can't read {path} as text: {error}. {mend}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Can't read {path}: {error}") from None


def opened(path: Path, mode: str = "rb", encoding: str | None = None) -> IO[Any]:
    opener: Any = gzip.open if is_gzip(path) else open
    return opener(path, mode, encoding=encoding)


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def is_jsonl(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))


def _encoding(path: Path) -> str:
    with opened(path) as file:
        while (sample := file.read(2**16)) and sample.isascii() and b"\0" not in sample:
            pass  # plain ASCII tells nothing
        found = chardet.detect(sample + file.read(2**16), include_encodings=_ENCODINGS)
    if not (encoding := found["encoding"] or "utf-8").lower().startswith("utf"):
        log.warning(f"{path} isn't UTF-8, and is read as {encoding}. data.encoding sets another.")
    return encoding
