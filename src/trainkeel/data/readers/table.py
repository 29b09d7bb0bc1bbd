"""`data=table`: a table with a label column. The other columns become one row of inputs."""

import logging
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkeel.data.fields import LARGEST_EXACT
from trainkeel.data.readers import sets
from trainkeel.data.readers.arrays import label_scale, without_offset
from trainkeel.data.readers.coding import Coding, in_order
from trainkeel.data.readers.sheet import Sheet, in_threads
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
    numeric: Columns = None,
    quoting: Literal["auto"] | bool = "auto",
    previous: dict[str, Any] | None = None,
) -> Data:
    given = encoding, label, header, quoting, missing, ignore_case, regress, decimal, normalize
    coding = Coding((derived, previous), *given, ignore, categorical, numeric)
    learnt = coding.learnt
    if predict_path:
        sheet = coding.read_input(predict_path)
        return Data(None, Rows(sheet, {"inputs": _encode(sheet, learnt)}))

    others = coding.file_sets(path, eval_path)
    sheet = coding.read(others.pop("train"))
    labels, fraction = coding.labels(sheet), 0 if others else eval_fraction
    held = sets.hold_out(
        labels, keys := _keys(sheet, learnt), sheet.rows, learnt, fraction, folds, fold
    )
    if folds and "eval" in others:
        others["other"] = others.pop("eval")
    if "mean" not in learnt:
        _learn(sheet, labels, ~held, learnt, normalize)
        learnt |= label_scale(labels[~held]) if regress else {}

    def arrays(sheet: Sheet, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {"inputs": _encode(sheet, learnt), "label": without_offset(labels, learnt)}

    whole = arrays(sheet, labels)
    train = Rows(sheet, whole, ~held)
    found: dict[str, Any] = {"eval": Rows(sheet, whole, held)} if held.any() else {}
    evaluated = []
    for name, files in others.items():
        evaluated.append(_keys(sheet := coding.read(files), learnt))
        found[name] = Rows(sheet, arrays(sheet, coding.labels(sheet)))
    sets.check_not_moved(keys[~held], *evaluated, learnt=learnt)
    classes = learnt.get("class_names")
    return Data(train, found.pop("eval", None), classes and len(classes), found, classes, learnt)


class Rows(ArraySource):
    def __init__(self, sheet: Sheet, arrays: dict[str, Any], kept: Any = slice(None)) -> None:
        super().__init__({key: np.ascontiguousarray(array[kept]) for key, array in arrays.items()})
        self._files, self._rows = sheet.files[kept], sheet.rows[kept]

    def origin(self, index: int) -> str:
        return f"{self._files[index]}, row {self._rows[index]}"


def _each(sheet: Sheet) -> Any:
    """Returns the `map` to use over columns. Threads pay only for long ones."""
    return in_threads if len(sheet.rows) > 20_000 else map


def _keys(sheet: Sheet, learnt: dict[str, Any]) -> np.ndarray:
    return sets.example_keys(*(_as_numbers(sheet.columns[name]) for name in learnt["columns"]))


def _as_numbers(column: Any) -> np.ndarray:
    """Returns a column's numbers, or a hash of each of its words."""
    if column.type != pa.string():
        return column.to_numpy()
    words = column.fill_null("").combine_chunks().dictionary_encode()
    return sets.example_keys(words.dictionary.to_pylist())[words.indices.to_numpy()]


def _learn(
    sheet: Sheet, labels: np.ndarray, train: np.ndarray, learnt: dict[str, Any], normalize: bool
) -> None:
    """Stores each column's categories, or its mean and scale, from the training rows."""
    # The order in which NumPy sums a matrix's columns. Another would change a run's last bits.
    total: Any = np.sum if len(learnt["columns"]) == 1 else lambda x: x.cumsum(out=x)[-1]
    rows = np.flatnonzero(train)

    def measure(name: str) -> tuple[float, float]:
        column = sheet.columns[name]
        if _is_the_label(values := _as_numbers(column), labels):
            log.warning(
                f"{sheet.path}: the input {name!r} is the label in other words, so the scores "
                "will mean little. Leave it out with data.ignore."
            )
        if name in learnt["categories"]:
            found = in_order(column.filter(train).drop_null().unique().to_pylist())
            learnt["categories"][name] = found
            log.info(f"{name!r} has {len(found):,} categories, such as {found[:3]}.")
            return 0.0, 1.0
        values = values.take(rows)
        if not len(values := values[~np.isnan(values)] if column.null_count else values):
            return 0.0, 1.0
        mean = float(total(values.copy()) / len(values))
        if not (normalize and np.ptp(values) > 0):
            return mean, 1.0
        values -= mean
        return mean, float(np.sqrt(total(np.square(values, out=values)) / len(values)))

    learnt["fill"], learnt["scale"] = map(
        list, zip(*_each(sheet)(measure, learnt["columns"]), strict=True)
    )
    learnt["mean"] = [mean * normalize for mean in learnt["fill"]]


def _is_the_label(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether it has one value for each class, or is the numeric label in other units."""
    rows = slice(None, None, 1 + len(labels) // 10_000)  # so many can't agree by chance
    values, labels = values[rows].astype(float), labels[rows]
    values, labels = values[known := ~np.isnan(values)], labels[known]
    if len(labels) < 8 or not (np.ptp(values) and np.ptp(labels)):
        return False
    if labels.dtype.kind == "f":
        return abs(np.corrcoef(values, labels)[0, 1]) > 1 - 1e-7
    return len(np.unique(values)) == len(np.unique(labels)) == len(np.unique(values + 1j * labels))


def _encode(sheet: Sheet, learnt: dict[str, Any]) -> np.ndarray:
    """Returns (rows, inputs) in float32. It empties the sheet as it goes, to save memory."""
    categories = learnt["categories"]
    widths = [len(categories[name]) if name in categories else 1 for name in learnt["columns"]]
    inputs = np.empty((sum(widths), len(sheet.rows)), np.float32)
    parts = np.split(inputs, np.cumsum(widths)[:-1])

    def fill(i: int) -> None:
        part, name = parts[i], learnt["columns"][i]
        column = sheet.columns.pop(name)
        if name in categories:
            known = pa.array(categories[name], pa.string())
            codes = pc.index_in(column, known).fill_null(-1).to_numpy()
            if new := (codes < 0).sum() - column.null_count:
                log.warning(f"{sheet.path}: {new:,} rows have a {name!r} that training didn't see.")
            part[:] = codes == np.arange(len(known))[:, None]
        else:
            values = column.fill_null(learnt["fill"][i]).to_numpy() - learnt["mean"][i]
            part[:] = np.divide(values, learnt["scale"][i], out=values)
            if np.abs(part).max() > LARGEST_EXACT:
                log.warning(f"{name!r} is too large for float32 to hold. Set data.normalize=true.")

    list(_each(sheet)(fill, range(len(parts))))
    return inputs.T
