"""A data set's classes, and holding examples out of one that comes without an eval set."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainkeel.base.errors import UsageError

log = logging.getLogger(__name__)

MOST_LISTED = 10_000
FEW_CLASSES = 20


def check_fraction(fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise UsageError(f"data.eval_fraction={fraction} must be at least 0 and less than 1.")


def log_classes(names: list[str]) -> None:
    more = f", and {len(names) - FEW_CLASSES:,} more" if len(names) > FEW_CLASSES else ""
    log.info(f"Classes: {', '.join(names[:FEW_CLASSES])}{more}.")


def held_out(labels: np.ndarray, fraction: float, name: str = "eval") -> np.ndarray:
    """A mask of that fraction of each class, whatever the run's seed. Each keeps an example."""
    order, held, start = _by_label(labels), np.zeros(len(labels), bool), 0
    for count in np.bincount(labels).tolist():
        # Rounding the running total, rather than each class, keeps the sum right.
        share = round((start + count) * fraction) - round(start * fraction)
        held[order[start : start + max(0, min(share, count - 1))]] = True
        start += count
    if fraction and not held.any():
        raise UsageError(
            f"data.{name}_fraction={fraction} holds out none of {len(labels)} examples. Raise it, "
            f"or set data.{name}_path."
        )
    if fraction:
        log.info(f"Holding out {held.sum():,} of {len(held):,} examples, as no {name}_path is set.")
    return held


def choose(
    labels: np.ndarray, others: dict[str, Any], fraction: float, folds: int | None, fold: int
) -> np.ndarray:
    """A mask of the eval set. A fold takes that name from one of the `others`, the given sets."""
    if folds is None and not fold:
        classes = labels if labels.dtype.kind == "i" else np.zeros(len(labels), int)
        return held_out(classes, 0 if others else fraction)
    if not (folds and 0 <= fold < folds and 2 <= folds <= len(labels)):
        raise UsageError(
            f"data.folds={folds} must be from 2 to the number of examples, {len(labels):,}, and "
            f"data.fold={fold} from 0 to one less than that."
        )
    if "eval" in others:
        others["other"] = others.pop("eval")
    # Dealt out in order of label, each fold gets its share of every class, or of every range.
    return np.argsort(_by_label(labels)) % folds == fold


def label_scale(labels: np.ndarray) -> dict[str, Any]:
    """What task=regress scales each of its targets by."""
    mean, std = labels.mean(0, np.float64), labels.std(0, np.float64)
    return {"label_mean": mean.tolist(), "label_std": np.where(std > 0, std, 1).tolist()}


def split_record(held: np.ndarray, names: Sequence[Any] | np.ndarray) -> dict[str, Any]:
    """For data.json. `names` say where each example is in the user's files."""
    listed = [np.asarray(names[i]).item() for i in np.flatnonzero(held)[:MOST_LISTED]]
    return {"train": int((~held).sum()), "eval": int(held.sum()), "held_out": listed}


def _by_label(labels: np.ndarray) -> np.ndarray:
    # RandomState's stream is frozen, so the order is the same in every NumPy.
    order = np.random.RandomState(0).permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]
