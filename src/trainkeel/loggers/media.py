"""Images and histograms in the one form that trackers take."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trainkeel.base.errors import describe

log = logging.getLogger(__name__)

BINS = 64


class Converter:
    """Converts a row for a tracker. A value that can't be converted is left out with a warning."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        self._refused: set[str] = set()

    def __call__(self, values: dict[str, Any]) -> dict[str, Any]:
        converted = {}
        for key, value in values.items():
            try:
                converted[key] = self._convert(value)
            except Exception as error:
                if key not in self._refused:
                    log.warning(f"{key} can't be shown in the tracker: {describe(error)}")
                self._refused.add(key)
        return converted


def pixels(image: Any) -> np.ndarray:
    """The image as (height, width, 3 or 4) in uint8. A batch becomes a grid."""
    array = np.asarray(image)
    shape = array.shape
    if array.ndim == 2 or (array.ndim == 3 and shape[-1] not in (1, 3, 4)):
        array = array[..., None]
    if array.ndim == 3:
        array = array[None]
    if array.ndim != 4 or array.shape[-1] not in (1, 3, 4) or not array.size:
        raise ValueError(f"an Image has 1, 3 or 4 channels last, and this one has shape {shape}")
    if array.dtype != np.uint8:
        array = np.rint(np.nan_to_num(array.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)
    count, height, width, channels = array.shape
    across = math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    grid = np.pad(array, [(0, across * down - count), (0, 0), (0, 0), (0, 0)])
    grid = grid.reshape(down, across, height, width, channels).swapaxes(1, 2)
    grid = grid.reshape(down * height, across * width, channels)
    return grid.repeat(3, axis=-1) if channels == 1 else grid


def bins(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """The counts and the edges, of the values that are finite."""
    array = np.asarray(values).astype(np.float64).ravel()
    return np.histogram(array[np.isfinite(array)], BINS)
