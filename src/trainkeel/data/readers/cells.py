"""A sheet's cells as numbers, dates and words. What could be read in two ways is refused."""

import re
import unicodedata
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkeel.base.errors import UsageError
from trainkeel.data.readers.delimited import MISSING, NO_NUMBER
from trainkeel.data.readers.sheet import Sheet

_OTHER = {".": ",", ",": "."}
_WHOLE = {mark: rf"(\d+|[1-9]\d{{0,2}}([{other} ]\d{{3}})+)" for mark, other in _OTHER.items()}
_NUMBER = {m: rf"^[-+]?({whole}([{m}]\d*)?|[{m}]\d+)(e[-+]?\d+)?$" for m, whole in _WHOLE.items()}
_SPELLINGS = {"[\xa0\u202f\u2009'\u2019]": " ", "\u2212": "-", "^true$": "1", "^false$": "0"}
_NO_LABEL = {"", "nan", "#n/a"}  # the other spellings may be classes
_AMOUNT = r"^[^\pL\d]{0,2}\d[-+\d.,e ]*(\W|\s\pL{1,4})?$"  # also $5, 50% and 12 kg
_DATE = r"^(\d{1,4}[-/. ]+(\d\d?|\pL{3,9})|\pL{3,9}\.? \d\d?)[-/., ]+\d{2,4}(\D|$)"


def kind_of(sheet: Sheet, name: str) -> str:
    """By most of its cells, so that a slip among numbers doesn't make categories of them all."""
    if _is_numeric(sheet.columns[name]):
        return "number"
    column = _usual(sheet, name).drop_null()
    for kind, pattern in {"date": _DATE, "number": _AMOUNT}.items():
        matches = pc.sum(pc.match_substring_regex(column, pattern), min_count=0).as_py()
        if 2 * matches >= len(column):
            return kind if len(column) else "number"
    return "category"


def spread_vectors(sheet: Sheet) -> None:
    """A column of lists of one length becomes NAME[0], NAME[1] and so on."""
    for name, column in list(sheet.columns.items()):
        if hasattr(column.type, "value_field"):
            lengths = pc.list_value_length(column).drop_null().unique().to_pylist()
            if len(lengths) == 1:
                del sheet.columns[name]
                for i in range(lengths[0]):
                    sheet.columns[f"{name}[{i}]"] = pc.list_element(column, i)


def to_numbers(sheet: Sheet, names: list[str], decimal: str | None) -> None:
    """Converts these columns to float64, with a null for a gap."""
    texts = {name: _usual(sheet, name) for name in names if not _is_numeric(sheet.columns[name])}
    mark = _decimal_mark(sheet, texts, decimal)
    for name in names:
        column = sheet.columns[name]
        if name in texts:
            column = pc.replace_substring_regex(texts.pop(name), f"[{_OTHER[mark]} +]", "")
            column = pc.replace_substring(column, ",", ".")
        column = column.cast(pa.float64(), safe=False)
        values = column.to_numpy()
        if (huge := np.abs(values) > np.finfo(np.float32).max).any():
            raise _not_a_number(sheet, name, int(huge.argmax()))
        if np.isnan(values).any():
            column = pc.if_else(pc.is_nan(column), None, column)
        sheet.columns[name] = column


def to_days(sheet: Sheet, name: str) -> None:
    """Since 1970. Only the year-first order is read, since 01/02 is a different day in the US."""
    column = pc.ascii_upper(pc.replace_substring(_usual(sheet, name), "/", "-"))
    column = pc.replace_substring_regex(column, r"(\.\d{6})\d+", r"\1")  # nanoseconds end in 2262
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            ticks = column.cast(pa.timestamp("us", zone)).cast(pa.int64())
            sheet.columns[name] = pc.divide(ticks.cast(pa.float64(), safe=False), 86400e6)
            return
    raise UsageError(
        f"{sheet.path}, column {name!r}, has dates, such as {column.drop_null()[0]}. Write all as "
        "2024-01-31 or 2024-01-31 13:45, or leave the column out with data.ignore."
    )


def to_words(sheet: Sheet, name: str, ignore_case: bool | None, gaps: bool) -> None:
    found, codes = labels(sheet, name, ignore_case, gaps)
    words = pa.array([word or None for word in found], pa.string())
    sheet.columns[name] = pa.chunked_array([words.take(codes)])


def labels(
    sheet: Sheet, name: str, ignore_case: bool | None, gaps: bool = False
) -> tuple[list[str], np.ndarray]:
    """The distinct words, and which of them each row has. With `gaps`, a missing one is empty."""
    encoded = text(sheet, name).combine_chunks().dictionary_encode()
    written, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    found = [_canonical(label) for label in written]
    words = {label.casefold() for label in found if not _is_whole(label)}
    coded = len(words) < len(set(found)) and words <= NO_NUMBER
    missing = words if coded else MISSING if gaps else _NO_LABEL
    spellings: dict[str, str] = {}
    numerals: dict[str, str] = {}
    for code, label in enumerate(found):
        folded, first, problem = label.casefold(), numerals.setdefault(label, written[code]), ""
        if folded in missing:
            what = f"{label!r} stands for no label" if label else "the cell is empty"
            found[code] = ""
            problem = "" if gaps else f"{what}. Mend it. data=table also has data.missing=drop."
        elif (other := spellings.setdefault(folded, label)) != label and ignore_case is None:
            problem = f"is {label!r} the same as {other!r}? Set data.ignore_case to true or false."
        elif _is_whole(label) and _telling_zeros(first) != _telling_zeros(written[code]):
            problem = f"is {written[code]!r} the same class as {first!r}? If not, rename one."
        if problem:
            raise UsageError(f"{sheet.at(name, int(np.argmax(codes == code)))}: {problem}")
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
    return UsageError(
        f"{sheet.at(name, row)}: {_cell(sheet, name, row)!r:.60} isn't a usable number. Mend it, "
        "or name the column in data.categorical or data.ignore."
    )


def _cell(sheet: Sheet, name: str, row: int) -> Any:
    return sheet.columns[name][row].as_py()


def _first(mask: Any) -> int | None:
    return row if (row := pc.index(mask, True).as_py()) >= 0 else None


def _is_numeric(column: Any) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(is_kind(column.type) for is_kind in kinds)


def text(sheet: Sheet, name: str) -> Any:
    column = sheet.columns[name]
    try:
        return pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
    except pa.ArrowException:
        raise UsageError(
            f"{sheet.path}, column {name!r}, holds {column.type}, and not one value a cell. "
            "Leave it out with data.ignore."
        ) from None


def _usual(sheet: Sheet, name: str) -> Any:
    """In lower case, with one spelling for each sign in a number, and a null for a gap."""
    column = pc.ascii_lower(text(sheet, name))
    if _first(pc.match_substring_regex(column, "[^-+0-9.,e]")) is not None:
        for pattern, usual in _SPELLINGS.items():
            column = pc.replace_substring_regex(column, pattern, usual)
    return pc.if_else(pc.is_in(column, pa.array(NO_NUMBER)), None, column)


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
