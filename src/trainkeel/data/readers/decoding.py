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
WESTERN = "Windows-1252"
_FIX = "If it is text, save it as UTF-8, or set data.encoding, as in cp1250, cp1251 or cp1254."

# How other code pages look in the Western one. Quotes and dashes tell nothing, nor do letters
# such as é, which most Latin code pages share.
_HIGH = r"[^\0-\x7f\xa0«»\u2013-\u2019“”•…]"
_TELLING = re.compile(rf"{_HIGH}(?<![áéíóúäöüçâîšžß])", re.IGNORECASE)
_MISPLACED = re.compile(
    rf"""{_HIGH}{{3}} | (?<={_HIGH}{{2}}). | (?<!\w){_HIGH}{{2}}(?!\w)  # other scripts
    | (?<!\w)[æêëìïñòõùû](?!\w) | (?<=[a-z])[¢¤¼½‡\u201a]  # one letter of those, and DOS
    | Ã[¡-¿] | (?<=Ã)[¡-¿] | (?<=â)€  # UTF-8
    # Czech
    | [ìù]\w | (?<!\w)[èò]\w | è([aeiouk]|sk|\w*[áí]) | (?<=[áu])è(?!\w\w?e) | (?<=[nv])ì
    | ø(i|\w*[áíšž]) | (?<=[bptv])øe | (?<=[aáo])ø | (?<=e)ò | ò[aeiou]
    # Polish
    | (?<=[a-zóê])[³¹¿¾ºŸ][a-z] | [£³¯¿][aeuóy](?!\w*[?¿]) | (?<=[aeiouóy])³ | (?<=[cjknwz])¹
    | œ[^\Wui] | ñ(?![aeiouáéíóú]) | (?<=[aeiuyœ])æ | (?<=[ijz])ê(?!t) | ê[bdkw³¿œ]
    | õ(?!e) | (?<![dm])û(?!\w) | û[bfghjksvz] | (?<=f)û  # Hungarian
    | [ýþð] | (?<![çmhl])ã(?!\w) | (?<=[^\Waeiou])ë  # Turkish, Romanian and Lithuanian
    """,
    re.VERBOSE | re.IGNORECASE,
)


def encodings(files: list[Path], given: str | None, learnt: dict[str, Any]) -> list[str]:
    """Returns each file's encoding. `given` is data.encoding.

    What isn't Unicode is in the run's code page, which is stored in `learnt`. Unless someone has
    named it, that is the Western one, and a file that reads badly in it is refused.
    """
    if given:
        learnt["encoding"] = given
        if given.lower().startswith("utf") or learnt.get("released"):
            return [given] * len(files)
    stored = learnt.get("encoding", "utf")
    page = WESTERN if stored.lower().startswith("utf") else stored
    found = remembered(_detected_encoding, files)
    found = [given or "utf-8" if name in (None, "ascii") else name for name in found]
    names = [name if name.startswith(("utf", "iso2022")) else page for name in found]
    western = [file for file, name in zip(files, names, strict=True) if name == WESTERN]
    for file, odd in zip(western, remembered(_not_western, western), strict=True):
        if odd and not given:
            raise UsageError(f"{file} isn't UTF-8, and as {WESTERN} it has {odd!r}. {_FIX}")
    learnt["encoding"] = page if page in names else learnt.get("encoding", names[0])
    return names


def _detected_encoding(path: Path) -> str | None:
    """Only its word on Unicode is sure. A table has too few words to show its code page."""
    era = chardet.EncodingEra.MODERN_WEB
    detector = chardet.UniversalDetector(encoding_era=era, max_bytes=MOST_BYTES_DETECTED)
    with _refusing(path), opened(path) as file:
        while (piece := file.read(PIECE)).isascii() and not (b"\0" in piece or b"\x1b" in piece):
            if not piece:  # there is nothing to detect, and chardet would take a while to say so
                return "ascii"
        file.seek(0)
        while not detector.done and (piece := file.read(PIECE)):
            detector.feed(piece)
    return (name := detector.close()["encoding"]) and codecs.lookup(name).name


def _not_western(path: Path) -> str | None:
    """Returns a piece of the text, if over a quarter of its telling characters are misplaced."""
    count, odd, example = 0, 0, None
    with _refusing(path), opened(path) as file:
        while text := (file.read(PIECE) + file.readline(PIECE)).decode(WESTERN, "replace"):
            # Turkish has no acute accents. Beside those, these letters are Icelandic or Czech.
            usual = "ýþðÝÞÐ" if re.search("[áíóú]", text) else ""
            for at in (m.start() for m in _TELLING.finditer(text) if m[0] not in usual):
                count += 1
                if _MISPLACED.match(text, at):
                    odd, example = odd + 1, example or text[max(0, at - 8) : at + 12]
            if 4 * odd > max(count, PIECE):  # so that a large file is refused quickly
                break
    return example if 4 * odd > count else None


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
