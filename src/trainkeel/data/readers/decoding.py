"""The text in a file, gzipped or not."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from trainkeel.base.errors import UsageError
from trainkeel.data.cache import remembered

PIECE = 2**16
MOST_BYTES_DETECTED = 2**24
LEAST_CONFIDENCE = 0.01  # one accented word among numbers can reach nearly this, in any code page
WESTERN = "Windows-1252"
_FIX = "If it is text, save it as UTF-8, or set data.encoding, as in cp1250, cp1251 or cp1254."


def encodings(files: list[Path], given: str | None, learnt: dict[str, Any]) -> list[str]:
    """Returns each file's encoding. `given` is data.encoding.

    What isn't Unicode is in the run's code page, which is stored in `learnt`. Unless someone has
    named it, that is the Western one, and a file that chardet takes for another is refused.
    """
    if given:
        learnt["encoding"] = given
        if given.lower().startswith("utf") or learnt.get("released"):
            return [given] * len(files)
    stored = learnt.get("encoding", "utf")
    page, names = WESTERN if stored.lower().startswith("utf") else stored, []
    for file, name in zip(files, remembered(_detect, files), strict=True):
        if name.startswith(("utf", "ascii")):
            names.append(given or "utf-8" if name == "ascii" else name)
        elif name == WESTERN or given or page != WESTERN:
            names.append(page)
        else:
            raise UsageError(f"{file} isn't UTF-8, and looks like {name}. {_FIX}")
    if names:
        learnt["encoding"] = page if page in names else learnt.get("encoding", names[0])
    return names


def _detect(path: Path) -> str:
    """Returns chardet's verdict. Among code pages that it can't tell apart, that is the Western."""
    with _refusing(path), opened(path) as file:
        content = file.read(MOST_BYTES_DETECTED + 4)  # so that chardet sees that it was cut
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect_all(
        content, ignore_threshold=True, encoding_era=era, max_bytes=MOST_BYTES_DETECTED
    )
    scores = {codecs.lookup(f["encoding"] or "utf-8").name: f["confidence"] for f in found[::-1]}
    best = codecs.lookup(found[0]["encoding"] or "utf-8").name
    if best.startswith(("utf", "ascii")):
        return best
    as_utf8 = content.decode("utf-8", "replace")
    if len(content) - len(as_utf8) > 2 * as_utf8.count("\ufffd"):
        return "utf-8"  # with stray bytes, which reading then reports
    reads_alike = content.decode(best, "replace") == content.decode(WESTERN, "replace")
    is_clear = scores[best] > max(2 * scores.get("cp1252", 0), LEAST_CONFIDENCE)
    return best if is_clear and not reads_alike else WESTERN


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """Yields the text in pieces, with no byte order mark, and every line ending in a line feed."""
    with open_text(path, encoding) as file:
        piece = file.read(PIECE).lstrip("\ufeff")
        while piece:
            if "\0" in piece:
                raise UnicodeError("it has a zero byte")
            yield piece
            piece = file.read(PIECE)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[Any]:
    with _refusing(path), opened(path, "rt", encoding) as file:
        yield file


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, LookupError) as error:
        raise UsageError(f"Can't read {path} as text: {error}. {_FIX}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Can't read {path}: {error}") from None


def opened(path: Path, mode: str = "rb", encoding: str | None = None) -> IO[Any]:
    opener: Any = gzip.open if is_gzip(path) else open
    return opener(path, mode, encoding=encoding)


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def is_jsonl(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
