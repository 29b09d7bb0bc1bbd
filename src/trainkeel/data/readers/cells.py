"""A sheet's cells as numbers and labels. Whatever could be read in two ways is refused."""

import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkeel.base.errors import UsageError
from trainkeel.data.readers.sheet import Sheet

_OTHER = {".": ",", ",": "."}
_WHOLE = {mark: rf"(\d+|[1-9]\d{{0,2}}([{other} ]\d{{3}})+)" for mark, other in _OTHER.items()}
_NUMBER = {m: rf"^[-+]?({whole}([{m}]\d*)?|[{m}]\d+)(e[-+]?\d+)?$" for m, whole in _WHOLE.items()}
_SPELLINGS = {"[\xa0\u202f\u2009'\u2019]": " ", "\u2212": "-", "^true$": "1", "^false$": "0"}
_MISSING = {"", "nan", "#n/a"}
MAYBE_MISSING = {"null", "na", "n/a", "?", "-"}  # among words, these may be classes
_MISSING_AMONG_NUMBERS = {"none", *MAYBE_MISSING}


def numbers(sheet: Sheet, names: list[str], decimal: str | None) -> np.ndarray:
    """(rows, columns), in float64."""
    texts = {name: _text(sheet, name) for name in names if not _is_numeric(sheet.columns[name])}
    for name, column in texts.items():
        texts[name] = column = pc.ascii_lower(column)
        if _first(pc.match_substring_regex(column, "[^-+0-9.,e]")) is not None:
            for pattern, usual in _SPELLINGS.items():
                texts[name] = pc.replace_substring_regex(texts[name], pattern, usual)
    mark = _decimal_mark(sheet, texts, decimal)
    values = np.empty((len(sheet.rows), len(names)))
    for number, name in enumerate(names):
        column = sheet.columns[name]
        if name in texts:
            column = pc.replace_substring_regex(texts[name], f"[{_OTHER[mark]} +]", "")
            column = pc.replace_substring(column, ",", ".")
        values[:, number] = column.cast(pa.float64(), safe=False).to_numpy()  # a null becomes NaN
        if not (fits := np.abs(values[:, number]) <= np.finfo(np.float32).max).all():
            raise _not_a_number(sheet, name, int(np.argmin(fits)))
    return values


def labels(sheet: Sheet, name: str, ignore_case: bool | None) -> tuple[list[str], np.ndarray]:
    """The distinct labels, and which of them each row has."""
    encoded = _text(sheet, name).combine_chunks().dictionary_encode()
    written = encoded.dictionary.to_pylist()
    found = [_canonical(label) for label in written]
    codes = encoded.indices.to_numpy().astype(np.int64)
    words = {label.casefold() for label in found if not _is_whole(label)}
    coded = len(words) < len(set(found)) and words <= _MISSING | _MISSING_AMONG_NUMBERS
    spellings: dict[str, str] = {}
    numerals: dict[str, str] = {}
    for code, label in enumerate(found):
        folded = label.casefold()
        if folded in _MISSING or (coded and folded in words):
            where = sheet.at(name, int(np.argmax(codes == code)))
            what = f"{label!r} stands for no label" if label else "the cell is empty"
            raise UsageError(f"{where}: {what}. Give the row a label, or remove it.")
        if spellings.setdefault(folded, label) != label and ignore_case is None:
            raise UsageError(
                f"{sheet.at(name, int(np.argmax(codes == code)))}: is {label!r} the same class as "
                f"{spellings[folded]!r}? Set data.ignore_case to true or false."
            )
        first = numerals.setdefault(label, written[code])
        if _is_whole(label) and _telling_zeros(first) != _telling_zeros(written[code]):
            raise UsageError(
                f"{sheet.at(name, int(np.argmax(codes == code)))}: is {written[code]!r} the same "
                f"class as {first!r}? If so, write them alike. If not, rename one."
            )
    return [label.casefold() for label in found] if ignore_case else found, codes


def in_order(found: list[str]) -> list[str]:
    """Numbers by their value, and then words by the alphabet."""
    return sorted(set(found), key=lambda x: (0, int(x)) if _is_whole(x) else (1, x.casefold(), x))


def _decimal_mark(sheet: Sheet, texts: dict[str, Any], decimal: str | None) -> str:
    """Checks that every cell is a number under one mark. 1,234 doesn't tell which; 1,23 does."""
    proof: dict[str, tuple[str, int]] = {}
    for name, column in texts.items():
        fits = {mark: pc.match_substring_regex(column, _NUMBER[mark]) for mark in _OTHER}
        either = fits[decimal] if decimal else pc.or_(*fits.values())
        if (row := _first(pc.invert(either))) is not None:
            raise _not_a_number(sheet, name, row)
        for mark, other in _OTHER.items():
            if (row := _first(pc.invert(fits[other]))) is not None:
                proof.setdefault(mark, (name, row))
    if len(proof) == 2:
        point, comma = (f"{sheet.at(*proof[m])} has {_cell(sheet, *proof[m])!r}" for m in ".,")
        raise UsageError(f"{point}, but {comma}. Use one decimal mark in the whole file.")
    if decimal or proof:
        return decimal or next(iter(proof))
    unsure = "," if sheet.delimiter == "," else "[.,]"
    for name, column in texts.items():
        if (row := _first(pc.match_substring_regex(column, unsure))) is not None:
            raise UsageError(
                f"{sheet.at(name, row)}: {_cell(sheet, name, row)!r} could have decimals or "
                "thousands. Set data.decimal=point or data.decimal=comma."
            )
    return "."


def _not_a_number(sheet: Sheet, name: str, row: int) -> UsageError:
    cell = _cell(sheet, name, row)
    what = "the cell is empty" if cell in ("", None) else f"{cell!r:.60} isn't a usable number"
    return UsageError(
        f"{sheet.at(name, row)}: {what}. Mend it, or leave the column out with data.ignore."
    )


def _cell(sheet: Sheet, name: str, row: int) -> Any:
    return sheet.columns[name][row].as_py()


def _first(mask: Any) -> int | None:
    return row if (row := pc.index(mask, True).as_py()) >= 0 else None


def _is_numeric(column: Any) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(is_kind(column.type) for is_kind in kinds)


def _text(sheet: Sheet, name: str) -> Any:
    column = sheet.columns[name]
    try:
        return pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
    except pa.ArrowException:
        raise UsageError(
            f"{sheet.path}, column {name!r}, holds {column.type}, and not one value a cell. "
            "Leave it out with data.ignore."
        ) from None


def _canonical(label: str) -> str:
    """A spreadsheet may save the class 1 as 1.0 or 1,00, and true as TRUE."""
    label = " ".join(unicodedata.normalize("NFC", label).replace("\u2212", "-").split())
    if whole := re.fullmatch(r"([-+]?[0-9]{1,18})([.,]0+)?", label):
        return str(int(whole[1]))
    return label.lower() if label.lower() in ("true", "false") else label


def _telling_zeros(label: str) -> list[str]:
    """Those that `_canonical` drops, though 042 may be a code and 1,000 a thousand."""
    return re.findall(r"(?<![\d.,])0+(?=\d)|[1-9]\d{0,2}[.,]000$", label)


def _is_whole(label: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", label))
