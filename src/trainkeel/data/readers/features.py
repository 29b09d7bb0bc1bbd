"""A table's columns as a model's inputs. What is learnt from the training rows is plain data."""

import logging
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkeel.base.errors import UsageError
from trainkeel.data.fields import LARGEST_EXACT
from trainkeel.data.readers import cells
from trainkeel.data.readers.sets import FEW_CLASSES
from trainkeel.data.readers.sheet import MOST_CELLS, Sheet

log = logging.getLogger(__name__)

_ID = re.compile(r"(?i:^(idx|index|unnamed:.*)$|(^|[^a-z])id$)|[a-z]I[dD]$")


def roles(sheet: Sheet, target: str, ignore: list[str], categorical: list[str]) -> dict[str, Any]:
    """Which columns are inputs, and which of those are categories or dates."""
    forced = {sheet.find(name, "data.categorical") for name in categorical}
    for name in {sheet.find(name, "data.ignore") for name in ignore} - {target}:
        del sheet.columns[name]
    cells.spread_vectors(sheet)
    if target not in sheet.columns:
        raise UsageError(f"{sheet.path}: the label {target!r} holds vectors. Use data=arrays.")
    if not (columns := [name for name in sheet.columns if name != target]):
        raise UsageError(f"{sheet.path} has no column to learn from, besides {target!r}.")
    kinds = {n: "category" if n in forced else cells.kind_of(sheet, n) for n in columns}
    categories: dict[str, list[str]] = {n: [] for n in columns if kinds[n] == "category"}
    for name in categories:
        count = len(cells.text(sheet, name).unique())
        problem = f"{sheet.path}: {name!r} has {count:,} categories in {len(sheet.rows):,} rows"
        is_id = name not in forced and 2 * count > len(sheet.rows)
        if (is_id and count > FEW_CLASSES) or count * len(sheet.rows) > MOST_CELLS:
            raise UsageError(f"{problem}, which is too many. Leave it out with data.ignore.")
        if is_id:
            log.warning(f"{problem}. If they are names or ids, leave it out with data.ignore.")
    dates = [name for name in columns if kinds[name] == "date"]
    found = {"label": target, "width": len(sheet.names), "columns": columns}
    return found | {"categories": categories, "dates": dates}


def parse(
    sheet: Sheet,
    learnt: dict[str, Any],
    decimal: str | None,
    ignore_case: bool | None,
    label: list[str],
    numeric_label: bool = False,
) -> None:
    """Keeps the inputs and the label, and turns the inputs into numbers or words, with nulls."""
    cells.spread_vectors(sheet)
    names, categories = [*learnt["columns"], *label], learnt.get("categories", {})
    sheet.columns = {n: sheet.columns[sheet.find(n, "an input in training")] for n in names}
    for name in categories:
        cells.to_words(sheet, name, ignore_case, gaps=True)
    for name in learnt.get("dates", []):
        cells.to_days(sheet, name)
    numbers = names if numeric_label else learnt["columns"]
    cells.to_numbers(sheet, [name for name in numbers if name not in categories], decimal)


def learn(sheet: Sheet, train: np.ndarray, learnt: dict[str, Any], normalize: bool) -> None:
    """Adds each column's categories, or its mean and scale."""
    # The order in which NumPy sums a matrix's columns. Another would change a run's last bits.
    total: Any = np.sum if len(learnt["columns"]) == 1 else lambda x: np.cumsum(x)[-1]
    for name in learnt["columns"]:
        column, mean, scale = sheet.columns[name].filter(train).drop_null(), 0.0, 1.0
        if not len(column):
            raise UsageError(f"{sheet.path}: {name!r} has no values. Put it in data.ignore.")
        if name in learnt["categories"]:
            learnt["categories"][name] = found = cells.in_order(column.unique().to_pylist())
            log.info(f"{name!r} has {len(found):,} categories, such as {found[0]!r}.")
        else:
            mean = float(total(values := column.to_numpy()) / len(values))
            if normalize and np.ptp(values) > 0:
                scale = float(np.sqrt(total((values - mean) ** 2) / len(values)))
            if _ID.search(name) or (name not in learnt["dates"] and _counts(sheet.columns[name])):
                log.warning(
                    f"{sheet.path}: the input {name!r} seems to number the rows, which gives the "
                    "label away in a sorted file. Leave it out with data.ignore."
                )
        for key, value in {"fill": mean, "mean": mean * normalize, "scale": scale}.items():
            learnt.setdefault(key, []).append(value)


def _counts(column: Any) -> bool:
    """Such a column isn't left out unasked, since a count may be a real input, such as the day."""
    values = column.to_numpy()
    return np.ptp(values) == len(values) - 1 > 4 and (np.diff(np.sort(values)) == 1).all()


def encode(sheet: Sheet, learnt: dict[str, Any]) -> np.ndarray:
    """(rows, inputs) in float32. It empties the sheet as it goes, to save memory."""
    parts, fills = [], learnt.get("fill", learnt["mean"])
    for i, name in enumerate(learnt["columns"]):
        column = sheet.columns.pop(name)
        if known := learnt.get("categories", {}).get(name):
            codes = pc.index_in(column, pa.array(known)).fill_null(-1).to_numpy()
            if new := (codes < 0).sum() - column.null_count:
                log.warning(f"{sheet.path}: {new:,} rows have a {name!r} that training didn't see.")
            parts.append(codes == np.arange(len(known))[:, None])
        else:
            values = column.fill_null(fills[i]).to_numpy() - learnt["mean"][i]
            parts.append((values / learnt["scale"][i]).astype(np.float32))
            if np.abs(parts[-1]).max() > LARGEST_EXACT:
                log.warning(f"{name!r} is too large for float32 to hold. Set data.normalize=true.")
    return np.vstack(parts, dtype=np.float32).T
