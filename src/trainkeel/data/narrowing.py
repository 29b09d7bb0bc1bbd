"""float64 fields reach the task as float32, unless `data.keep_dtypes` names them."""

import functools
import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from trainkeel.data.fields import map_arrays
from trainkeel.data.source import Batch, Wrapper

log = logging.getLogger(__name__)

LARGEST_EXACT = 2**24  # above it, float32 can't tell whole numbers apart


class Keeping(Wrapper):
    """A source with fields that keep their type."""

    def __init__(self, source: Any, keep_dtypes: Collection[str]) -> None:
        self._source, self.keep_dtypes = source, keep_dtypes


def narrow(batch: Batch, source: Any) -> Batch:
    kept = getattr(source, "keep_dtypes", ())

    def narrowed(name: str, array: np.ndarray) -> np.ndarray:
        return _narrowed(name, array) if array.dtype == np.float64 and name not in kept else array

    return map_arrays(narrowed, batch)


@functools.cache  # so that each is said once
def say_narrowed(key: str, badly: bool = False) -> None:
    harm = f", which can't hold its values above {LARGEST_EXACT:,} exactly" if badly else ""
    log.log(
        logging.WARNING if badly else logging.INFO,
        f"The data's {key} is float64, and reaches the task as float32{harm}. "
        f"To keep it, add '+data.keep_dtypes=[{key}]'.",
    )


def _narrowed(key: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrowed = array.astype(np.float32)
    changed = array[(narrowed != array) & ~np.isnan(array)]
    if changed.size:
        say_narrowed(key, bool(np.abs(changed).max() > LARGEST_EXACT))
    return narrowed
