"""`data=table`: a CSV, TSV or Parquet file with a label column. The other columns are inputs."""

import logging
import re
from typing import Any, Literal

import numpy as np

from trainkeel.base.errors import UsageError
from trainkeel.data.fingerprint import fingerprint_files
from trainkeel.data.narrowing import LARGEST_EXACT
from trainkeel.data.readers import cells
from trainkeel.data.readers.paths import existing
from trainkeel.data.readers.sheet import Sheet, plain, read_sheet
from trainkeel.data.readers.split import check_fraction, held_out, log_classes, split_record
from trainkeel.data.source import ArraySource, Data

log = logging.getLogger(__name__)

FEW_CLASSES = 20  # with more, they must average two rows each


def table(
    path: str,
    label: str | int = "label",
    eval_path: str | None = None,
    eval_fraction: float = 0.2,
    ignore: list[str | int] | str | None = None,
    normalize: bool = True,
    decimal: Literal["point", "comma"] | None = None,
    ignore_case: bool | None = None,
    encoding: str | None = None,
    derived: dict[str, Any] | None = None,
) -> Data:
    check_fraction(eval_fraction)
    label, mark = str(label), {"point": ".", "comma": ",", None: None}[decimal]
    learnt = derived if derived and "columns" in derived else {}

    def read(sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
        """The first file read decides the columns and the classes, unless a run already has."""
        target = sheet.find(label, "data.label")
        found, codes = cells.labels(sheet, target, ignore_case)
        if not learnt:
            learnt["columns"] = _input_columns(sheet, target, ignore)
            learnt["class_names"] = _classes(sheet, target, found, codes)
        columns = [sheet.find(name, "an input in training") for name in learnt["columns"]]
        labels = _numbered(sheet, target, found, codes, learnt["class_names"])
        return cells.numbers(sheet, columns, mark), labels

    def source(inputs: np.ndarray, labels: np.ndarray) -> ArraySource:
        scaled = (inputs - learnt["mean"]) / learnt["scale"]
        if np.abs(scaled).max(initial=0) > LARGEST_EXACT:
            log.warning(
                f"{path} has inputs too large for float32 to hold. Set data.normalize=true."
            )
        return ArraySource({"inputs": scaled.astype(np.float32), "label": labels})

    sheet = read_sheet(existing("data.path", path), label, encoding)
    inputs, labels = read(sheet)
    held = held_out(labels, 0 if eval_path else eval_fraction)
    train = inputs[~held]
    if "mean" not in learnt:
        _warn_of_row_numbers(sheet, learnt["columns"], inputs)
        varies = normalize & (np.ptp(train, axis=0) > 0)
        learnt["mean"] = (train.mean(0) * normalize).tolist()
        learnt["scale"] = np.where(varies, train.std(0), 1.0).tolist()
        learnt["split"] = split_record(held, sheet.rows)
    evaluated = source(inputs[held], labels[held]) if held.any() else None
    if eval_path:
        evaluated = source(
            *read(read_sheet(existing("data.eval_path", eval_path), label, encoding))
        )
    for key, name in {"data.path": path, "data.eval_path": eval_path}.items():
        if name and (file := existing(key, name)).is_file():
            fingerprint_files([file])  # so that a refusal of changed data can name it
    names = learnt["class_names"]
    return Data(source(train, labels[~held]), evaluated, len(names), {}, names, learnt)


def _input_columns(sheet: Sheet, target: str, ignore: list[str | int] | str | None) -> list[str]:
    ignored = [ignore] if isinstance(ignore, str) else ignore or []
    left_out = {target, *(sheet.find(str(name), "data.ignore") for name in ignored)}
    if columns := [name for name in sheet.columns if name not in left_out]:
        return columns
    raise UsageError(f"{sheet.path} has no column to learn from, besides {sorted(left_out)}.")


def _warn_of_row_numbers(sheet: Sheet, columns: list[str], inputs: np.ndarray) -> None:
    """They aren't left out unasked, since a count may be a real input, such as the day."""
    for name, values in zip(columns, inputs.T, strict=True):
        counts = len(values) > 5 and (np.diff(values) == 1).all()
        if counts or re.fullmatch(r"id|idx|index|unnamed:[\d.]+", plain(name)):
            log.warning(
                f"{sheet.path}: the input {name!r} seems to number the rows, which gives the "
                "label away in a sorted file. Leave it out with data.ignore."
            )


def _classes(sheet: Sheet, target: str, found: list[str], codes: np.ndarray) -> list[str]:
    names = cells.in_order(found)
    if len(names) > max(FEW_CLASSES, len(codes) / 2):
        raise UsageError(
            f"{sheet.path}, column {target!r}, has {len(names):,} values in {len(codes):,} rows, "
            "so they are hardly classes. Check data.label."
        )
    counts = np.bincount(_numbered(sheet, target, found, codes, names))
    for number in np.flatnonzero(counts == 1)[:3]:  # often a slip of the hand, or a row of totals
        row = int(np.argmax(codes == found.index(names[number])))
        log.warning(f"{sheet.at(target, row)}: no other row has the label {names[number]!r}.")
    for name in names:
        if name.casefold() in cells.MAYBE_MISSING:
            log.warning(f"{sheet.path}: {name!r} is a class. Remove rows that have no label.")
    if all(re.fullmatch(r"[-\d.,]+", n) for n in names) and re.search("[.,]", "".join(names)):
        log.warning(
            f"{sheet.path}: each value of {target!r} is a class. To regress, use data=arrays."
        )
    log_classes(names)
    return names


def _numbered(
    sheet: Sheet, target: str, found: list[str], codes: np.ndarray, names: list[str]
) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.array([numbers.get(label, -1) for label in found], np.int64)[codes]
    if labels.min() < 0:
        row = int(labels.argmin())
        raise UsageError(
            f"{sheet.at(target, row)}: training has no label {found[codes[row]]!r}. "
            f"It has {', '.join(names[:FEW_CLASSES])}."
        )
    return labels
