"""What a table's cells mean: numbers, dates, categories, classes and gaps.

Training decides it once, as plain data for data.json. Every later file is read by that, so a row
means the same alone as among others. What could be read in two ways is refused.
"""

import json
import logging
import re
import shlex
import unicodedata
from contextlib import suppress
from dataclasses import InitVar, asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkeel.base.errors import UsageError
from trainkeel.data.cache import fingerprint_files
from trainkeel.data.readers import sets
from trainkeel.data.readers import sheet as sheets
from trainkeel.data.readers.decoding import encodings
from trainkeel.data.readers.sets import FEW_CLASSES
from trainkeel.data.readers.sheet import MISSING, NO_NUMBER, Sheet, first_true

log = logging.getLogger(__name__)

_LARGEST = float(np.finfo(np.float32).max)
_NO_LABELS = {"", "?", "nan", "-1"}  # what a test file may have in their place
_OTHER = {".": ",", ",": "."}
_WHOLE = {mark: rf"(\d+|[1-9]\d{{0,2}}([{other} ]\d{{3}})+)" for mark, other in _OTHER.items()}
_NUMBER = {m: rf"^[-+]?({whole}([{m}]\d*)?|[{m}]\d+)(e[-+]?\d+)?$" for m, whole in _WHOLE.items()}
_SPELLINGS = {"[\xa0\u202f\u2009'\u2019]": " ", "\u2212": "-", "^true$": "1", "^false$": "0"}
_AMOUNT = r"^[^\pL\d]{0,2}\d[-+\d.,e ]*(\W|\s\pL{1,4})?$"  # also $5, 50% and 12 kg
_DATE = r"^(\d{1,4}[-/. ]+(\d\d?|\pL{3,9})|\pL{3,9}\.? \d\d?)[-/., ]+\d{2,4}(\D|$)"
_DATE += r"|^\d{4}[-/]\d\d?[-/]\d\b"
_INDEX = re.compile(r"Unnamed: 0|__index_level_|0 \(unnamed\)")  # as pandas and R save theirs
_ID = re.compile(r"(?i:^(idx|index|no|nr|row[ _]?(no|number)?)\.?$|(^|[^a-z])id$)|[a-z]I[dD]$")


@dataclass
class Coding:
    """The fields are a builder's keys. `learnt` is what training decided from its first file."""

    stored: InitVar[tuple[Any, Any]]  # the builder's `derived` and `previous`
    encoding: str | None
    label: str | int
    header: bool | str
    quoting: bool | str
    missing: str
    ignore_case: bool | None
    regress: bool = False
    decimal: str | None = None
    normalize: bool = True
    ignore: Any = None
    categorical: Any = None
    numeric: Any = None
    text: str | int | None = None  # if given, this column is the only input, and stays as it is

    def __post_init__(self, stored: tuple[Any, Any]) -> None:
        (derived, previous), keys = stored, asdict(self)
        # A run that continues keeps its coding, unless a key that decides it has changed.
        before = (previous or {}).get("keys", {})
        if any(before.get(key, value) != value for key, value in keys.items() if key != "encoding"):
            previous = sets.decisions(previous)
        self.learnt: dict[str, Any] = sets.decisions(None) | {"keys": keys}
        self.learnt |= derived or previous or {}
        self._mark = {"point": ".", "comma": ","}.get(self.decimal or "")
        self._forced: set[str] = set()  # the columns of data.categorical
        self._listed = {
            key: [] if keys[key] is None else list(map(str, np.atleast_1d(keys[key])))
            for key in ("ignore", "categorical", "numeric")
        }

    def file_sets(self, path: sets.Paths, eval_path: sets.Paths | None) -> dict[str, list[Path]]:
        def has_labels(file: Path) -> bool:
            """Kaggle's test files lack the column, and Hugging Face's fill it with -1."""
            sheet = self._open([file], labelled=True)
            found = sheet.matches(_name(self.label, self.learnt.get("label")))
            return bool(found and {*_text(sheet, found[0]).unique().to_pylist()} - _NO_LABELS)

        return sets.file_sets(
            path, eval_path, self.learnt, wanted=sheets.is_table, labelled=has_labels
        )

    def read_input(self, path: str) -> Sheet:
        """Reads predict's input, which needs no label, and of which no row is dropped."""
        files = list(sets.files_under(sets.existing("input", path)))
        return self.read(list(filter(sheets.is_table, files)) or files, labelled=False)

    def read(self, files: list[Path], labelled: bool = True) -> Sheet:
        """Returns the inputs and the label, as numbers or words, with nulls for gaps."""
        self._deciding = "columns" not in self.learnt
        self._problems: list[str] = []
        self._fixes: dict[str, Any] = {}
        sheet = self._open(files, labelled)
        if self._deciding:
            self._choose_inputs(sheet)
        self._select(sheet, labelled)
        label, written = self.learnt["label"], dict(sheet.columns)
        words = [*self.learnt["categories"], *([label] if labelled and not self.regress else [])]
        if self.text is None:
            for name in self.learnt["dates"]:
                self._to_days(sheet, name)
            words += self._to_numbers(sheet, [name for name in written if name not in words])
        for name in words:
            self._to_words(sheet, name)
        self._handle_gaps(sheet, written, drop=labelled and self.missing == "drop")
        fingerprint_files(files)  # so that a refusal of changed data can name them
        return sheet

    def labels(self, sheet: Sheet) -> np.ndarray:
        """Returns the numbers to predict, or the classes' numbers."""
        label = self.learnt["label"]
        if self.regress:
            return sheet.columns[label].to_numpy()
        if is_new := "class_names" not in self.learnt:
            self.learnt["class_names"] = in_order(sheet.columns[label].unique().to_pylist())
        names = self.learnt["class_names"]
        labels = pc.index_in(sheet.columns[label], pa.array(names)).fill_null(-1).to_numpy()
        if labels[row := int(labels.argmin())] < 0:
            raise UsageError(
                f"{sheet.at(label, row)}: training has no label '{sheet.columns[label][row]}'. "
                f"It has {', '.join(names[:FEW_CLASSES])}."
            )
        if is_new:
            _check_classes(sheet, label, names, labels)
        return labels.astype(np.int64)

    def _open(self, files: list[Path], labelled: bool) -> Sheet:
        learnt, label = self.learnt, _name(self.label, self.learnt.get("label"))
        options = sheets.Options(
            label if labelled else _name(self.text, learnt["columns"][0]),
            lambda file: encodings([file], self.encoding, learnt)[0],
            learnt.get("header", "auto") if self.header == "auto" else self.header,
            learnt.get("quoting", "auto") if self.quoting == "auto" else self.quoting,
            labelled,
        )
        if not (labelled or options.header) and learnt.get("width") == 2:
            options.delimiters = learnt.get("delimiter", ",")  # one column can't show its own
        if labelled and self.text is None and (self._mark or learnt.get("decimal")) != ",":
            categories = learnt.get("categories", self._listed["categorical"])
            options.words = [*categories, *([] if self.regress else [label])]
        return sheets.read_sheet(files, options)

    def _choose_inputs(self, sheet: Sheet) -> None:
        wanted = {name: f"data.{key}" for key, names in self._listed.items() for name in names}
        wanted |= {} if self.text is None else {str(self.text): "data.text"}
        own = sheet.find(wanted | {str(self.label): "data.label"})
        listed = {key: {own[name] for name in names} for key, names in self._listed.items()}
        label, kinds = own[str(self.label)], {}
        if self.text is not None:
            kinds[own[str(self.text)]] = "text"
        else:
            self._forced = listed["categorical"]
            sheet.spread_vectors(but=(others := {label, *listed["ignore"]}))
            for name in sheet.columns:
                if name not in others:
                    kinds[name] = self._kind(sheet, name, name in listed["numeric"])
        self.learnt |= {
            "label": label,
            "width": len(sheet.names),
            "header": sheet.header,
            "delimiter": sheet.delimiter,
            "columns": [name for name in kinds if kinds[name]],
            "categories": {name: [] for name in kinds if kinds[name] == "category"},
            "dates": [name for name in kinds if kinds[name] == "date"],
            "gaps": {},
        }
        if not (self.learnt["columns"] or self._problems):
            raise UsageError(f"{sheet.path} has no column to learn from, besides {label!r}.")

    def _kind(self, sheet: Sheet, name: str, numeric: bool) -> str:
        """Returns "number", "date" or "category", or "" for a column that is no input."""
        column, rows = sheet.columns[name], len(sheet.rows)
        if name.endswith(sheets.UNNAMED) and not _INDEX.match(name):
            row, number = sheet.rows[first_true(pc.not_equal(column, ""))], name.split()[0]
            problem = f"{sheet.path}, row {row}, has a value in column {int(number) + 1}"
            return self._note(f"{problem}, which has no name.", "ignore", number)
        if pa.types.is_nested(column.type):
            return self._note(_not_one_value(sheet, name), "ignore", name)
        forced = name in self._forced
        if not (forced or numeric) and _numbers_the_rows(sheet, name):
            log.warning(
                f"{sheet.path}: {name!r} seems to number the rows, which gives the label away in a "
                "sorted file, so it is left out. If it is a real input, name it in data.numeric."
            )
            return ""
        kind = "category" if forced else "number" if numeric else _kind_of_most(sheet, name)
        if kind == "category":
            count = len(_text(sheet, name).unique())
            problem = f"{sheet.path}: {name!r} has {count:,} categories in {rows:,} rows"
            like_names = not forced and 2 * count > rows
            if (like_names and count > FEW_CLASSES) or count * rows > sheets.MOST_CELLS:
                return self._note(f"{problem}, which is too many.", "ignore", name)
            if like_names:
                log.warning(f"{problem}. If they are names or ids, leave it out with data.ignore.")
        return kind

    def _select(self, sheet: Sheet, labelled: bool) -> None:
        """Keeps the inputs and the label, under the names that they had in training."""
        learnt = self.learnt
        sheet.spread_vectors(but=[learnt["label"]])
        if not (labelled or sheet.header) and len(sheet.names) + 1 == learnt.get("width"):
            names = [str(i) for i in range(learnt["width"]) if str(i) != learnt["label"]]
            sheet.columns = dict(zip(names, sheet.columns.values(), strict=True))
        asked = {name: (name, "an input in training") for name in learnt["columns"]}
        if self.text is not None:
            asked = {name: (_name(self.text, name), "data.text") for name in asked}
        if labelled:
            asked[learnt["label"]] = _name(self.label, learnt["label"]), "data.label"
        own = sheet.find(dict(asked.values()), by_position=not learnt.get("header"))
        if self.text is not None and any(name.endswith(sheets.UNNAMED) for name in sheet.names[1:]):
            log.warning(
                f"{sheet.path} has values in columns with no name, which are left out. If they are "
                f"the ends of texts, put quotes around each text that has a {sheet.delimiter!r}."
            )
        sheet.columns = {name: sheet.columns[own[key]] for name, (key, _) in asked.items()}

    def _to_numbers(self, sheet: Sheet, names: list[str]) -> list[str]:
        """Converts to float64. Returns the columns which the refusal will say are categories."""
        texts = {n: _usual(sheet, n) for n in names if not _is_numeric(sheet.columns[n])}
        wrong = [name for name in texts if self._note_if_no_number(sheet, name, texts[name])]
        mark = self._decimal_mark(sheet, {n: texts[n] for n in texts if n not in wrong})
        for name in (name for name in names if name not in wrong):
            column = sheet.columns[name]
            if name in texts:
                column = pc.replace_substring_regex(texts.pop(name), f"[{_OTHER[mark]} +]", "")
                column = pc.replace_substring(column, ",", ".")
            values = column.cast(pa.float64(), safe=False).to_numpy()
            usual = max(-values.min(), values.max()) <= _LARGEST  # a NaN fails it too
            if not usual and (huge := np.abs(values) > _LARGEST).any():
                self._note(_no_number(sheet, name, int(huge.argmax())), "ignore", name)
            sheet.columns[name] = pa.chunked_array([pa.array(values, from_pandas=not usual)])
        return [name for name in wrong if name in self._fixes.get("categorical", ())]

    def _note_if_no_number(self, sheet: Sheet, name: str, column: Any) -> bool:
        pattern = _NUMBER[self._mark] if self._mark else "|".join(_NUMBER.values())
        if (row := first_true(pc.invert(pc.match_substring_regex(column, pattern)))) is not None:
            few = len(column.unique()) <= max(FEW_CLASSES, min(100, len(column) / 4))
            self._note(_no_number(sheet, name, row), "categorical" if few else "ignore", name)
        return row is not None

    def _decimal_mark(self, sheet: Sheet, texts: dict[str, Any]) -> str:
        """1,23 shows its mark. 1,234 has training's, or is refused if its file shows another."""
        cells: dict[str, str] = {}  # one that shows each mark, and under "?" one that has a doubt
        for name, column in texts.items():
            point, comma = (pc.match_substring_regex(column, _NUMBER[mark]) for mark in ".,")
            either = pc.and_(point, comma)
            masks = {".": pc.invert(comma), ",": pc.invert(point)}
            masks |= {f"?{m}": pc.and_(either, pc.match_substring(column, m)) for m in ".,"}
            for key, mask in masks.items():
                if key not in cells and (row := first_true(mask)) is not None:
                    cells[key] = f"{sheet.at(name, row)} has '{sheet.columns[name][row]}'"
        if "." in cells and "," in cells:
            self._note(f"{cells['.']}, but {cells[',']}. Use one decimal mark in the whole file.")
        shown = "," if "," in cells else "." if "." in cells else sheet.decimal
        mark = self._mark or self.learnt.get("decimal", shown)
        if doubt := cells.get("?,") or cells.get("?."):
            mark = mark or ("." if sheet.delimiter == "," and "?," not in cells else None)
            # A file with another delimiter may come from a country with the other mark.
            is_foreign = sheet.delimiter != self.learnt.get("delimiter", sheet.delimiter)
            if mark is None or (is_foreign and len(sheet.names) > 1 and not (shown or self._mark)):
                problem = "which could have decimals or thousands: data.decimal is point or comma"
                self._note(f"{doubt}, {problem}.", "decimal", "point")
            elif shown not in (None, mark):
                problem = f"Other cells have the decimal mark {shown!r}, but training has {mark!r}"
                self._note(f"{doubt}. {problem}. Save the files alike.")
        self.learnt.setdefault("decimal", mark)
        return shown or mark or "."

    def _to_days(self, sheet: Sheet, name: str) -> None:
        """Converts to days since 1970. The year must be first, as 01/02 is ambiguous."""
        column = pc.ascii_upper(pc.replace_substring(_usual(sheet, name), "/", "-"))
        column = pc.replace_substring_regex(column, r"(\.\d{6})\d+", r"\1")  # ns would end in 2262
        column = pc.replace_substring_regex(column, r"([- ])(\d)\b", r"\10\2")  # 2024/1/2 9:05
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                ticks = column.cast(pa.timestamp("us", zone)).cast(pa.int64())
                sheet.columns[name] = pc.divide(ticks.cast(pa.float64(), safe=False), 86400e6)
                return
        example = _text(sheet, name).filter(column.is_valid())[0]
        problem = f"{sheet.path}, column {name!r}, has dates, such as {example}."
        self._note(f"{problem} Write all as 2024-01-31 or 2024-01-31 13:45.", "ignore", name)
        sheet.columns[name] = pa.chunked_array([np.zeros(len(column))])

    def _to_words(self, sheet: Sheet, name: str) -> None:
        encoded = _text(sheet, name).combine_chunks().dictionary_encode()
        written, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        words = [_canonical(word) for word in written]
        if self._deciding:
            self.learnt["gaps"][name] = sorted(self._gaps_among(words, name))
            self._note_look_alikes(sheet, name, written, codes)
        gaps = self.learnt["gaps"][name]
        words = [word.casefold() for word in words] if self.ignore_case else words
        found = pa.array([None if w.casefold() in gaps else w for w in words], pa.string())
        sheet.columns[name] = pa.chunked_array([found.take(codes)])

    def _gaps_among(self, words: list[str], name: str) -> set[str]:
        """Among words, NA may be North America, unless data.missing says that there are gaps."""
        others = {word.casefold() for word in words if not _is_whole(word)}
        if others <= NO_NUMBER and any(map(_is_whole, words)):
            return NO_NUMBER
        if self.missing != "refuse" and name not in self._forced:
            return MISSING
        gaps = {"", "nan", "#n/a"} if name == self.learnt["label"] else MISSING - {"na", "null"}
        for word in (word for word in words if word.casefold() in MISSING - gaps):
            kind = "class" if name == self.learnt["label"] else f"category of {name!r}"
            log.warning(f"{word!r} is a {kind}. If it marks a gap, set data.missing.")
        return gaps

    def _note_look_alikes(self, sheet: Sheet, name: str, written: list[str], codes: Any) -> None:
        firsts: dict[str, str] = {}
        for code, cell in enumerate(written):
            word = _canonical(cell)
            first = firsts.setdefault(word.casefold(), cell)
            if first == cell or word.casefold() in self.learnt["gaps"][name]:
                continue
            where = sheet.at(name, int(np.argmax(codes == code)))
            if _canonical(first) != word and self.ignore_case is None:
                problem = f"is {cell!r} the same as {first!r}? data.ignore_case is true or false."
                self._note(f"{where}: {problem}", "ignore_case", "true")
                return
            if _is_whole(word) and _telling_zeros(first) != _telling_zeros(cell):
                self._note(f"{where}: is {cell!r} the same class as {first!r}? If not, rename one.")
                return

    def _handle_gaps(self, sheet: Sheet, written: dict[str, Any], drop: bool) -> None:
        """A label is never made up, so a row with none is dropped even where gaps are filled."""
        dropped = np.zeros(len(sheet.rows), bool)
        for name, column in sheet.columns.items():
            is_label = name == self.learnt["label"]
            if not column.null_count or (self.text is not None and not is_label):
                continue
            if column.null_count == len(column) and self._deciding and not is_label:
                self._note(f"{sheet.path}: {name!r} has no values.", "ignore", name)
            elif self.missing == "refuse":
                cell = written[name][row := column.is_null().to_numpy().argmax()].as_py()
                what = "the cell is empty, or marks a missing value"
                if cell and isinstance(cell, str):
                    what = f"{cell!r} stands for no {'label' if is_label else 'value'}"
                if "missing" not in self._fixes:
                    what += ". data.missing=drop leaves such rows out; data.missing=fill fills gaps"
                self._note(f"{sheet.at(name, row)}: {what}.", "missing", "fill")
            elif drop or is_label:
                dropped |= column.is_null().to_numpy()
            else:
                log.info(f"{sheet.path}: filling {column.null_count:,} gaps in {name!r}.")
        self._refuse_if_problems()
        if dropped.all():
            raise UsageError(f"{sheet.path}: every row has a gap. Try data.missing=fill.")
        if dropped.any():
            count = f"{dropped.sum():,} of {len(dropped):,}"
            log.warning(f"{sheet.path}: dropping {count} rows, for gaps.")
            sheet.keep(~dropped)

    def _note(self, problem: str, key: str = "", value: str = "") -> str:
        """Keeps a problem for the one refusal, with the value of a key that gets past it."""
        self._problems.append(problem)
        if key in self._listed:
            if self._deciding and value != self.learnt.get("label"):
                self._fixes.setdefault(key, list(self._listed[key])).append(value)
        elif key:
            self._fixes[key] = value
        return ""

    def _refuse_if_problems(self) -> None:
        lines = self._problems[:50]
        if more := len(self._problems[50:]):
            lines.append(f"And so on, in {more:,} more columns.")
        if self._fixes:
            overrides = (f"data.{key}={_as_value(value)}" for key, value in self._fixes.items())
            lines.append(f"Fix the file, or add: {shlex.join(overrides)}")
        if lines:
            raise UsageError(("\n" if len(self._problems) > 1 else " ").join(lines))


def in_order(words: list[str]) -> list[str]:
    """Sorts numbers by their value, and then words by the alphabet."""
    return sorted(set(words), key=lambda x: (0, int(x)) if _is_whole(x) else (1, x.casefold(), x))


def _name(given: str | int | None, stored: str | None) -> str:
    """A position counts in the training file. In others, that column is found by its name."""
    return stored if stored and (given is None or _is_whole(str(given))) else str(given)


def _as_value(value: str | list[str]) -> str:
    """Spells it as Hydra's command line does."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_value, value))}]"
    return value if value.isalpha() and value.isascii() else json.dumps(value, ensure_ascii=False)


def _check_classes(sheet: Sheet, label: str, names: list[str], labels: np.ndarray) -> None:
    counted = f"{sheet.path}, column {label!r}, has {len(names):,} values"
    fix = "To predict a number, use task=regress."
    if len(names) > max(FEW_CLASSES, len(labels) / 2):
        raise UsageError(f"{counted}, so they are hardly classes. Check data.label. {fix}")
    numeric = all(re.fullmatch(r"[-\d.,]+", name) for name in names)
    if numeric and (len(names) > FEW_CLASSES or re.search("[.,]", "".join(names))):
        log.warning(f"{counted}, and each is taken for a class. {fix}")
    for number in np.flatnonzero(np.bincount(labels) == 1)[:3]:  # often a slip, or a row of totals
        where = sheet.at(label, int(np.argmax(labels == number)))
        log.warning(f"{where}: no other row has the label {names[number]!r}.")
    sets.log_classes(names)


def _numbers_the_rows(sheet: Sheet, name: str) -> bool:
    """Whether it is named as an id and hardly repeats, or counts by ones beside other inputs."""
    column = sheet.columns[name]
    is_named = bool(_ID.search(name)) and 2 * len(column.unique()) > len(column)
    with suppress(pa.ArrowException):
        values = column.cast(pa.float64(), safe=False).to_numpy()
        if is_named:
            return not (values % 1 > 0).any()  # a price index has decimals
        if np.ptp(values) == len(values) - 1 > 6 and len(sheet.columns) > 2:
            return bool((np.diff(np.sort(values)) == 1).all())
    return is_named or bool(_INDEX.match(name))


def _kind_of_most(sheet: Sheet, name: str) -> str:
    """Goes by most of the cells, so that a slip among numbers doesn't make categories of them."""
    if _is_numeric(sheet.columns[name]):
        return "number"
    column = _usual(sheet, name).drop_null()
    for kind, pattern in {"date": _DATE, "number": _AMOUNT}.items():
        matches = pc.sum(pc.match_substring_regex(column, pattern), min_count=0).as_py()
        if 2 * matches >= len(column):
            return kind if len(column) else "number"
    return "category"


def _no_number(sheet: Sheet, name: str, row: int) -> str:
    return f"{sheet.at(name, row)}: {sheet.columns[name][row].as_py()!r:.60} isn't a usable number."


def _not_one_value(sheet: Sheet, name: str) -> str:
    return f"{sheet.path}, column {name!r}, holds {sheet.columns[name].type}, not one value a cell."


def _is_numeric(column: Any) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(is_kind(column.type) for is_kind in kinds)


def _text(sheet: Sheet, name: str) -> Any:
    column = sheet.columns[name]
    try:
        return pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
    except pa.ArrowException:
        raise UsageError(f"{_not_one_value(sheet, name)} Leave it out with data.ignore.") from None


def _usual(sheet: Sheet, name: str) -> Any:
    """Returns the cells in lower case, with one spelling for each sign, and nulls for gaps."""
    column = pc.ascii_lower(_text(sheet, name))
    if first_true(pc.match_substring_regex(column, "[^-+0-9.,e]")) is not None:
        for pattern, usual in _SPELLINGS.items():
            column = pc.replace_substring_regex(column, pattern, usual)
    return pc.if_else(pc.is_in(column, pa.array(NO_NUMBER)), None, column)


def _canonical(word: str) -> str:
    """A spreadsheet may save the class 1 as 1.0 or 1,00, and true as TRUE."""
    word = " ".join(unicodedata.normalize("NFC", word).replace("\u2212", "-").split())
    if whole := re.fullmatch(r"([-+]?[0-9]{1,18})([.,]0+)?", word):
        return str(int(whole[1]))
    return word.lower() if word.lower() in ("true", "false") else word


def _telling_zeros(word: str) -> list[str]:
    """Returns the zeros that `_canonical` drops, though 042 may be a code and 1,000 a thousand."""
    return re.findall(r"(?<![\d.,])0+(?=\d)|[1-9]\d{0,2}[.,]000$", word)


def _is_whole(word: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", word))
