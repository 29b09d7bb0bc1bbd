"""Flow matching, as far as it is the same on both backends.

An image and its noise are joined by a straight line, from noise at time 0 to the image at time 1.
The model sees a point on that line and its time, and predicts the velocity: image minus noise.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from starter.shapes import image_shape
from trainkeel import UsageError
from trainkeel.data import Batch, DataSpec
from trainkeel.stats import Image, Loss

TIME_FEATURES = 16  # the U-Nets see cos(pi * k * time) for each k below this


def check_images(data: DataSpec) -> tuple[int, ...]:
    """Returns the shape of one image."""
    if data.input_shape is None or len(data.input_shape) not in (2, 3):
        raise UsageError(f"task=flow needs images as inputs, not {data.shapes}. Try data=digits.")
    return data.input_shape


def check_model(forward: Callable[..., Any]) -> None:
    try:
        inspect.signature(forward).bind("images", "times")
    except TypeError:
        raise UsageError("task=flow calls model(images, times). Try model=unet.") from None


def flow_loss(model: Any, batch: Batch, noise: Any, times: Any) -> Loss:
    """Returns the velocity's mean squared error. Pixels go from 0 to 1, or are bytes."""
    pixels = batch["inputs"]
    images = 2 * (pixels / 255 if str(pixels.dtype).endswith("uint8") else pixels) - 1
    velocity = images - noise
    points = noise + times.reshape(-1, *[1] * (noise.ndim - 1)) * velocity
    errors = (model(points, times) - velocity) ** 2
    return Loss.of(errors.reshape(len(errors), -1).mean(1), batch["mask"])


def sample_noise(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Always the same, so that the samples of two evaluations can be compared."""
    return np.random.RandomState(0).normal(size=(count, *shape)).astype(np.float32)


def as_image(samples: Any) -> Image:
    shape, channels_first = image_shape(tuple(samples.shape[1:]), halvings=0)
    if channels_first:
        samples = samples.swapaxes(1, 2).swapaxes(2, 3)
    return Image((samples.reshape(-1, *shape) + 1) / 2)
