"""Reading examples from any source into one dict of NumPy arrays."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainkeel.base import wire
from trainkeel.base.arrays import to_numpy
from trainkeel.base.errors import RunError, UsageError, describe
from trainkeel.data.narrowing import narrow
from trainkeel.data.source import Batch

log = logging.getLogger(__name__)

_SAMPLED = 16


class Request(NamedTuple):
    """One rank's part of one batch."""

    indices: list[int]
    seeds: list[tuple[int, int, int]] | None
    real: int  # rows that aren't padding
    position: int  # after this batch


class ExampleError(RunError):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"example {index}: {problem}")


def augments(source: Any) -> bool:
    """Whether it has `augment(example, rng)`. Many a Dataset has a flag or transform so named."""
    try:
        _, rng, *_ = inspect.signature(source.augment).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return False
    positional = rng.kind in (rng.POSITIONAL_ONLY, rng.POSITIONAL_OR_KEYWORD)
    return positional and (rng.default is rng.empty or rng.name == "rng")


def read(source: Any, indices: list[int], seeds: Sequence[Sequence[int]] | None = None) -> Batch:
    """With `seeds`, one an example, the source's `augment` is applied."""
    return narrow(read_whole(source, indices, seeds), source)


def read_whole(source: Any, indices: list[int], seeds: Sequence[Sequence[int]] | None) -> Batch:
    """As `read`, with every field in the source's own type."""
    if hasattr(source, "__getitems__"):
        examples = source.__getitems__(indices)
    else:
        examples = [_attributed(index, source.__getitem__, index) for index in indices]
    if isinstance(examples, Mapping):
        if seeds is None:
            return {key: _native(to_numpy(array)) for key, array in examples.items()}
        examples = [{key: rows[i] for key, rows in examples.items()} for i in range(len(indices))]
    if seeds is not None:
        examples = [
            _attributed(index, source.augment, example, np.random.default_rng(seed))
            for index, example, seed in zip(indices, examples, seeds, strict=True)
        ]
    return stack(examples, indices)


def stack(examples: Sequence[Any], indices: Sequence[int]) -> Batch:
    rows = [_attributed(i, as_arrays, e) for i, e in zip(indices, examples, strict=True)]
    first = {key: value.shape for key, value in rows[0].items()}
    for index, row in zip(indices, rows, strict=True):
        if (shapes := {key: value.shape for key, value in row.items()}) != first:
            raise ExampleError(
                index, f"it has shapes {shapes}, but example {indices[0]} has {first}"
            )
    return {key: _native(np.stack([row[key] for row in rows])) for key in first}


def check_labels(batch: Batch, indices: Sequence[int], num_classes: int | None) -> None:
    """JAX would clamp a label that is out of range, and train on."""
    if num_classes is None:
        return
    if "label" in batch and batch["label"].ndim == 1:
        _check_range("label", batch["label"], indices, num_classes)
        return
    for key in ("label", "targets"):
        if key in batch and batch[key].dtype.kind in "iu":  # floats may be soft labels
            _check_range(key.removesuffix("s"), batch[key], indices, num_classes)


def _check_range(key: str, labels: np.ndarray, indices: Sequence[int], num_classes: int) -> None:
    if labels.dtype.kind in "iub" and labels.min() >= 0 and labels.max() < num_classes:
        return
    bad = ~((labels >= 0) & (labels < num_classes) & (labels % 1 == 0))
    if bad.any():
        at = tuple(np.argwhere(bad)[0])
        raise ExampleError(
            indices[at[0]],
            f"its {key} is {labels[at]}, but {num_classes} classes allow 0 to {num_classes - 1}",
        )


def warn_if_sorted(source: Any, count: int, key: str) -> None:
    """For a config key that uses only the first `count` examples. Judged by a sample."""
    if count >= len(source) or len(source) < _SAMPLED:
        return
    spread = np.linspace(0, len(source) - 1, _SAMPLED).astype(int).tolist()
    labels = read(source, [count - 1, *spread]).get("label")
    if labels is None or labels.ndim != 1 or labels[0] == labels[-1]:
        return
    rises = np.diff(labels[1:].astype(np.float64))
    if rises.any() and (rises.min() >= 0 or rises.max() <= 0):
        log.warning(
            f"{key} takes the first {count:,} examples of a set that seems sorted by class, and so "
            "misses classes. Shuffle the set, or use all of it."
        )


def _attributed(index: int, function: Any, *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        raise ExampleError(index, describe(error)) from error


def as_arrays(example: Any) -> dict[str, np.ndarray]:
    if example is None:
        raise UsageError("it is None. After Grain's filter(), add to_iter_dataset()")
    if isinstance(example, tuple | list) and len(example) == 2:
        example = {"inputs": example[0], "label": example[1]}
    if not isinstance(example, Mapping):
        raise UsageError(f"expected a dict or (inputs, label), not a {type(example).__name__}")
    arrays = {key: to_numpy(value) for key, value in example.items()}
    for key, array in arrays.items():
        if not wire.is_numeric(array.dtype):
            raise UsageError(f"{key!r} isn't numeric. Convert it in the source, or leave it out")
    return arrays


def _native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
