"""Text files in whichever encoding and line ends they were saved."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from trainkeel.base.errors import UsageError

log = logging.getLogger(__name__)

PIECE = 2**16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # begins like UTF-16's, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western languages scatter their accents. Whole words of such bytes are another script.
_ANOTHER_SCRIPT = re.compile("[\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")
# In Windows-1252, an accented letter before a quote, dash or the like can be valid UTF-8 by chance.
# Left out are the first bytes of Latin, Greek and Cyrillic letters, and of punctuation.
_BY_CHANCE = re.compile(
    rb"[\xc7-\xcd\xd2-\xe1\xe3-\xef][\x85\x8b\x91-\x94\x96\x97\x99\x9b\xa0\xab\xad\xae\xbb]+"
)


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text in pieces, with no byte order mark, and every line ending in a line feed."""
    try:
        encoding = encoding or _detect(path)
        for line, piece in _pieces(path, encoding):
            if bad := _UNDECODED.search(piece) or re.search("\0", piece):
                line += piece.count("\n", 0, bad.start())
                raise UsageError(
                    f"{path}, line {line}, isn't {encoding} text. If the file is text, save it "
                    "as UTF-8, or set data.encoding."
                )
            yield piece
    except LookupError:
        raise UsageError(f"data.encoding={encoding} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeError as error:
        raise UsageError(f"{path} isn't {encoding} text, or is cut short: {error}") from None
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None


def _pieces(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Each piece, with the line on which it starts."""
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        line, piece = 1, file.read(PIECE).lstrip("\ufeff")
        while piece:
            yield line, piece
            line, piece = line + piece.count("\n"), file.read(PIECE)


def _detect(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) <= max(even, odd) // 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    invalid = False
    for _, piece in _pieces(path, "utf-8"):
        invalid = invalid or bool(_UNDECODED.search(piece))
    if not invalid:
        return "utf-8"
    for _, piece in _pieces(path, "utf-8"):
        decoded = set(_DECODED_BEYOND_ASCII.findall(piece))
        mixed = not all(_BY_CHANCE.fullmatch(character.encode()) for character in decoded)
        if "\0" in piece or mixed or _ANOTHER_SCRIPT.search(piece):
            return "utf-8"  # damaged, mixed or unknown, so reading it names the line
    log.warning(f"{path} isn't UTF-8, and is read as Windows-1252. data.encoding sets another.")
    return "cp1252"
