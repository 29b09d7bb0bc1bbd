"""The text in a file, gzipped or not."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from trainkeel.base.errors import UsageError
from trainkeel.data.cache import remembered

PIECE = 2**16
MOST_BYTES_DETECTED = 2**26
_UNICODE_OR_WINDOWS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# What other scripts, and UTF-8, look like in Windows-1252. Quotes and dashes don't count.
_ODD = r"[^\0-\x7f\xa0«»\u2013-\u2019“”•…]"
_GIBBERISH = re.compile(rf"{_ODD}{{3,}}|(?<!\w){_ODD}{{2}}(?!\w)|Ã[¡-¿]|â€.")
_FIX = "If it is text, save it as UTF-8, or set data.encoding, as in cp1251, cp1250 or gbk."


def encodings(files: list[Path], given: str | None, learnt: dict[str, Any]) -> list[str]:
    """Returns each file's encoding. `given` is data.encoding.

    A run stores its code page in `learnt`, and from then on reads with it whatever isn't Unicode.
    """
    if given:
        learnt["encoding"] = given
        return [given] * len(files)
    stored, names = learnt.get("encoding", "utf"), []
    for file, (name, doubt) in zip(files, remembered(_detect, files), strict=True):
        if name == "cp1252" and not stored.lower().startswith("utf"):
            name = stored
        elif doubt:
            raise UsageError(f"{file} isn't UTF-8, and as Windows-1252 it has {doubt!r}. {_FIX}")
        if name == "cp1252" or "encoding" not in learnt:
            learnt["encoding"] = name
        names.append(name)
    return names


def _detect(path: Path) -> tuple[str, str | None]:
    """Returns the encoding, and a piece of the text if that is gibberish."""
    with _refusing(path), opened(path) as file:
        content = file.read(MOST_BYTES_DETECTED + 1)
    if content.isascii() and b"\0" not in content:  # there is nothing to detect, so save the time
        return "utf-8", None
    found = chardet.detect(
        content, max_bytes=MOST_BYTES_DETECTED, include_encodings=_UNICODE_OR_WINDOWS
    )
    name = codecs.lookup(found["encoding"] or "utf-8").name
    return name, _gibberish(content) if name == "cp1252" else None


def _gibberish(content: bytes) -> str | None:
    text = content.decode("cp1252", "replace")
    odd, accented = _GIBBERISH.findall(text), len(text) - len(text.encode("ascii", "ignore"))
    if 2 * sum(map(len, odd)) > accented:
        return odd[0][:20]
    # Czech or Turkish gives likely letters in unlikely words. Below this, a verdict is chance.
    other = chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB)
    if other["confidence"] > 0.04 and (name := other["encoding"]):
        words = zip(text.split(), content.decode(name, "replace").split(), strict=False)
        return next((ours[:20] for ours, its in words if ours != its and its.isalpha()), None)
    return None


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
