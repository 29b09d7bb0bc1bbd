"""Reading examples from any source into one dict of NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainkeel.arrays import to_numpy
from trainkeel.data.source import Batch, Data, DataSpec
from trainkeel.errors import RunError, UsageError, describe
from trainkeel.wire import is_numeric


class ExampleError(RunError):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"example {index}: {problem}")


def read(source: Any, indices: list[int], seeds: Sequence[Sequence[int]] | None = None) -> Batch:
    """With `seeds`, one an example, the source's `augment` is applied."""
    if hasattr(source, "__getitems__"):
        examples = source.__getitems__(indices)
    else:
        examples = [_attributed(index, source.__getitem__, index) for index in indices]
    if isinstance(examples, Mapping):
        if seeds is None:
            return {key: _narrow(to_numpy(array)) for key, array in examples.items()}
        examples = [{key: rows[i] for key, rows in examples.items()} for i in range(len(indices))]
    if seeds is not None:
        examples = [
            _attributed(index, source.augment, example, np.random.default_rng(seed))
            for index, example, seed in zip(indices, examples, seeds, strict=True)
        ]
    return stack(examples, indices)


def stack(examples: Sequence[Any], indices: Sequence[int]) -> Batch:
    rows = [_attributed(i, _as_arrays, e) for i, e in zip(indices, examples, strict=True)]
    first = {key: value.shape for key, value in rows[0].items()}
    for index, row in zip(indices, rows, strict=True):
        if (shapes := {key: value.shape for key, value in row.items()}) != first:
            raise ExampleError(
                index, f"it has shapes {shapes}, but example {indices[0]} has {first}"
            )
    return {key: _narrow(np.stack([row[key] for row in rows])) for key in first}


def check_labels(batch: Batch, indices: Sequence[int], num_classes: int | None) -> None:
    """JAX would clamp a label that is out of range, and train on."""
    labels = batch.get("label")
    if labels is None or num_classes is None or labels.ndim != 1:
        return
    if labels.min() < 0 or labels.max() >= num_classes:
        row = int(np.argmax((labels < 0) | (labels >= num_classes)))
        raise ExampleError(
            indices[row],
            f"its label is {labels[row]}, but {num_classes} classes allow 0 to {num_classes - 1}",
        )


def inspect_data(data: Data) -> DataSpec:
    """Checks that no set is empty, and takes the shapes from the first training example."""
    for name, source in {"train": data.train, **data.eval_sets}.items():
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            kind = type(source).__name__
            raise UsageError(f"The {name} set, a {kind}, needs __len__ and __getitem__.")
        if len(source) == 0:
            raise UsageError(f"The {name} set is empty. Check the data config.")
    batch = read(data.train, [0], [[0]] if hasattr(data.train, "augment") else None)
    shapes = {key: array.shape[1:] for key, array in batch.items()}
    dtypes = {key: array.dtype.name for key, array in batch.items()}
    return DataSpec(shapes, dtypes, data.num_classes, data.class_names)


def _attributed(index: int, function: Any, *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        raise ExampleError(index, describe(error)) from error


def _as_arrays(example: Any) -> dict[str, np.ndarray]:
    if isinstance(example, tuple | list) and len(example) == 2:
        example = {"inputs": example[0], "label": example[1]}
    if not isinstance(example, Mapping):
        raise UsageError(f"expected a dict or (inputs, label), not a {type(example).__name__}")
    arrays = {key: to_numpy(value) for key, value in example.items()}
    for key, array in arrays.items():
        if not is_numeric(array.dtype):
            raise UsageError(f"{key!r} isn't numeric. Convert it in the source, or leave it out")
    return arrays


def _narrow(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float64 else array
