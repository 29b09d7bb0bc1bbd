"""`data=table`: a table with a label column. The other columns are inputs."""

import logging
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkeel.base.errors import UsageError
from trainkeel.data.fingerprint import fingerprint_files
from trainkeel.data.readers import cells, features
from trainkeel.data.readers import sets as split
from trainkeel.data.readers.arrays import label_scale
from trainkeel.data.readers.delimited import MISSING
from trainkeel.data.readers.sets import existing, file_sets, files_under
from trainkeel.data.readers.sheet import Sheet, read_table
from trainkeel.data.source import ArraySource, Data

log = logging.getLogger(__name__)

Columns = list[str | int] | str | int | None


def table(
    path: str | list[str],
    label: str | int = "label",
    eval_path: str | list[str] | None = None,
    eval_fraction: float = 0.2,
    ignore: Columns = None,
    normalize: bool = True,
    decimal: Literal["point", "comma"] | None = None,
    ignore_case: bool | None = None,
    encoding: str | None = None,
    derived: dict[str, Any] | None = None,
    header: Literal["auto"] | bool = "auto",
    missing: Literal["refuse", "drop", "fill"] = "refuse",
    categorical: Columns = None,
    regress: bool = False,
    folds: int | None = None,
    fold: int = 0,
    predict_path: str | None = None,
) -> Data:
    split.check_fraction(eval_fraction)
    learnt = dict(derived) if derived and "columns" in derived else {}
    mark = {"point": ".", "comma": ",", None: None}[decimal]

    def read(files: list[Path]) -> tuple[Sheet, str]:
        """Also gives the label's column. The first file decides the roles, unless a run has."""
        name = learnt.get("label", str(label)) if isinstance(label, int) else label
        words = [*learnt.get("categories", _listed(categorical)), *([] if regress else [name])]
        sheet = read_table(files, name, encoding, header, None if mark == "," else words)
        target = sheet.find(name, "data.label")
        if not learnt:
            learnt.update(features.roles(sheet, target, _listed(ignore), _listed(categorical)))
        features.parse(sheet, learnt, mark, ignore_case, [target], numeric_label=regress)
        if not regress:
            cells.to_words(sheet, target, ignore_case, gaps=missing != "refuse")
        _mind_gaps(sheet, target, missing)
        fingerprint_files(files)  # so that a refusal of changed data can name them
        return sheet, target

    def labelled(sheet: Sheet, target: str) -> np.ndarray:
        if regress:
            return sheet.columns[target].to_numpy()
        if "class_names" not in learnt:
            learnt["class_names"] = _classes(sheet, target)
        return _numbered(sheet, target, learnt["class_names"])

    if predict_path:  # as text, so that a row of gaps isn't taken for a blank one
        files = list(files_under(existing("input", predict_path)))
        had_names = not learnt.get("label", "").isdigit()
        sheet = read_table(files, learnt["columns"][0], encoding, header and (had_names or header))
        if sheet.names[0] == "0" and len(sheet.names) + 1 == learnt.get("width"):  # no label
            names = [str(i) for i in range(learnt["width"]) if str(i) != learnt["label"]]
            sheet.columns = dict(zip(names, sheet.columns.values(), strict=False))
        features.parse(sheet, learnt, mark, ignore_case, [])
        _mind_gaps(sheet, None, "fill" if missing == "drop" else missing)
        return Data(None, Rows(sheet, {"inputs": features.encode(sheet, learnt)}))

    decided: dict[str, Any] = {}
    others = file_sets(path, eval_path, decided)
    sheet, target = read(others.pop("train"))
    labels = labelled(sheet, target)
    keys, fraction = split.example_keys(sheet.rows), 0 if others else eval_fraction
    held = split.hold_out(labels, keys, sheet.rows, decided, fraction, folds, fold)
    if folds and "eval" in others:
        others["other"] = others.pop("eval")
    if "mean" not in learnt:
        features.learn(sheet, ~held, learnt, normalize)
        learnt["split"] = decided["split"]
        learnt |= label_scale(labels[~held]) if regress else {}
    arrays = {"inputs": features.encode(sheet, learnt), "label": labels}
    sets: dict[str, Any] = {"eval": Rows(sheet, arrays, held)} if held.any() else {}
    train = Rows(sheet, arrays, ~held)
    for name, files in others.items():
        labels = labelled(*(found := read(files)))
        sets[name] = Rows(found[0], {"inputs": features.encode(found[0], learnt), "label": labels})
    classes = learnt.get("class_names")
    return Data(train, sets.pop("eval", None), classes and len(classes), sets, classes, learnt)


class Rows(ArraySource):
    def __init__(self, sheet: Sheet, arrays: dict[str, Any], kept: Any = slice(None)) -> None:
        super().__init__({key: np.ascontiguousarray(array[kept]) for key, array in arrays.items()})
        self._files, self._rows = sheet.files[kept], sheet.rows[kept]

    def origin(self, index: int) -> str:
        return f"{self._files[index]}, row {self._rows[index]}"


def _listed(columns: Columns) -> list[str]:
    return [str(name) for name in np.atleast_1d([] if columns is None else columns)]


def _mind_gaps(sheet: Sheet, target: str | None, missing: str) -> None:
    """A label is never made up, so a row that has none is dropped even where gaps are filled."""
    dropped, filled = np.zeros(len(sheet.rows), bool), 0
    for name, column in sheet.columns.items():
        if column.null_count and missing == "refuse":
            raise UsageError(
                f"{sheet.at(name, pc.index(column.is_null(), True).as_py())}: the cell is empty, "
                "or marks a missing value. Set data.missing=drop to leave such rows out, or "
                "data.missing=fill to keep them."
            )
        if column.null_count and (missing == "drop" or name == target):
            dropped |= column.is_null().to_numpy()
        else:
            filled += column.null_count
    if dropped.all():
        raise UsageError(
            f"{sheet.path}: every row has a gap. Try data.missing=fill, or data.ignore."
        )
    if dropped.any():
        log.warning(f"{sheet.path}: dropping {dropped.sum():,} of {len(dropped):,} rows, for gaps.")
        sheet.keep(~dropped)
    if filled:
        log.info(f"{sheet.path}: filling {filled:,} gaps.")


def _classes(sheet: Sheet, target: str) -> list[str]:
    names = cells.in_order(sheet.columns[target].unique().to_pylist())
    counted = f"{sheet.path}, column {target!r}, has {len(names):,} values"
    mend = "To predict a number, use task=regress."
    if len(names) > max(split.FEW_CLASSES, len(sheet.rows) / 2):
        raise UsageError(f"{counted}, so they are hardly classes. Check data.label. {mend}")
    numeric = all(re.fullmatch(r"[-\d.,]+", name) for name in names)
    if numeric and (len(names) > split.FEW_CLASSES or re.search("[.,]", "".join(names))):
        log.warning(f"{counted}, and each is taken for a class. {mend}")
    labels = _numbered(sheet, target, names)
    for number in np.flatnonzero(np.bincount(labels) == 1)[:3]:  # often a slip, or a row of totals
        where = sheet.at(target, int(np.argmax(labels == number)))
        log.warning(f"{where}: no other row has the label {names[number]!r}.")
    for name in (name for name in names if name.casefold() in MISSING | {"-"}):
        log.warning(f"{sheet.path}: {name!r} is a class. If it means no label, set data.missing.")
    split.log_classes(names)
    return names


def _numbered(sheet: Sheet, target: str, names: list[str]) -> np.ndarray:
    labels = pc.index_in(sheet.columns[target], pa.array(names)).fill_null(-1).to_numpy()
    if labels[row := int(labels.argmin())] < 0:
        raise UsageError(
            f"{sheet.at(target, row)}: training has no label '{sheet.columns[target][row]}'. "
            f"It has {', '.join(names[: split.FEW_CLASSES])}."
        )
    return labels.astype(np.int64)
