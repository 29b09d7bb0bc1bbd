"""Holding examples out of a training set that comes without an eval set."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainkeel.base.errors import UsageError

log = logging.getLogger(__name__)

MOST_LISTED = 10_000


def check_fraction(fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise UsageError(f"data.eval_fraction={fraction} must be at least 0 and less than 1.")


def log_classes(names: list[str]) -> None:
    more = f", and {len(names) - 20:,} more" if len(names) > 20 else ""
    log.info(f"Classes: {', '.join(names[:20])}{more}.")


def held_out(labels: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of that fraction of each class, whatever the run's seed. Each keeps an example."""
    # RandomState's stream is frozen, so the split is the same in every NumPy.
    order = np.random.RandomState(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held, start = np.zeros(len(labels), bool), 0
    for count in np.bincount(labels).tolist():
        # Rounding the running total, rather than each class, keeps the sum right.
        share = round((start + count) * fraction) - round(start * fraction)
        held[order[start : start + max(0, min(share, count - 1))]] = True
        start += count
    if fraction and not held.any():
        raise UsageError(
            f"data.eval_fraction={fraction} holds out none of {len(labels)} examples. Raise it, "
            "or set data.eval_path."
        )
    if fraction:
        log.info(f"Holding out {held.sum():,} of {len(held):,} examples, as no eval_path is set.")
    return held


def split_record(held: np.ndarray, names: Sequence[Any] | np.ndarray) -> dict[str, Any]:
    """For data.json. `names` say where each example is in the user's files."""
    listed = [np.asarray(names[i]).item() for i in np.flatnonzero(held)[:MOST_LISTED]]
    return {"train": int((~held).sum()), "eval": int(held.sum()), "held_out": listed}
