"""Reading examples from any source into a batch of NumPy arrays, and the text beside it."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainkeel.base.errors import RunError, UsageError, describe
from trainkeel.data.fields import Fields, Padding, downcast, map_arrays, to_fields
from trainkeel.data.generators import Generators
from trainkeel.data.source import Batch

log = logging.getLogger(__name__)

_SAMPLED = 16

Seeds = Sequence[Sequence[int]] | None  # one for each example, in training


class Traits(NamedTuple):
    """What inspection.py has found out about a source."""

    generators: Generators | None = None  # None if reading it is known to use none
    padding: Padding = Padding()
    max_length: int | None = None
    # Where ranks share one global batch: the lengths to pad it to. None where each has its own.
    buckets: Sequence[int] | None = None


_NO_TRAITS = Traits()


def traits_of(source: Any) -> Traits:
    return getattr(source, "probed_traits", None) or _NO_TRAITS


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


def collates(source: Any) -> bool:
    return callable(getattr(source, "collate", None))


def read(source: Any, indices: list[int], seeds: Seeds = None) -> Batch:
    """With `seeds`, the source's `augment` is applied."""
    return downcast(read_fields(source, indices, seeds)[0], source)


def read_fields(source: Any, indices: list[int], seeds: Seeds) -> Fields:
    """As `read`, with the text, and with every array in the source's own type.

    Once a source has drawn a random number, its generators are seeded before each example. The
    batch that first shows this is read again, so no result depends on which batch that was.
    """
    if (generators := traits_of(source).generators) is None:
        return assemble(source, fetch(source, indices, seeds), indices)
    if not generators.drawn:
        with generators.preserved():
            fields = assemble(source, fetch(source, indices, seeds), indices)
        if not generators.drawn:
            return fields
    examples = []
    with generators.preserved():
        for row, index in enumerate(indices):
            generators.seed(*(seeds[row] if seeds else [index]))
            examples += _as_list(fetch(source, [index], seeds and [seeds[row]]), 1)
        return assemble(source, examples, indices)


def fetch(source: Any, indices: list[int], seeds: Seeds) -> Any:
    """Returns a list of examples, or a dict that the source has stacked itself."""
    if hasattr(source, "__getitems__"):
        examples = source.__getitems__(indices)
    else:
        examples = [_call_for_example(index, source.__getitem__, index) for index in indices]
    if seeds is None or not augments(source):
        return _as_list(examples, len(indices)) if collates(source) else examples
    return [
        _call_for_example(index, source.augment, example, np.random.default_rng(seed))
        for index, example, seed in zip(
            indices, _as_list(examples, len(indices)), seeds, strict=True
        )
    ]


def assemble(source: Any, examples: Any, indices: Sequence[int]) -> Fields:
    if isinstance(examples, Mapping):
        return to_fields(examples)
    if not collates(source):
        return _stack(examples, indices)
    try:
        batch, texts = to_fields(_as_dict(source.collate(examples)), collated=True)
    except Exception as error:
        raise RunError(f"the source's collate failed: {describe(error)}") from error
    for name, text in texts.items():
        if isinstance(text, str) or len(text) != len(examples):
            raise RunError(f"collate must give {name} as a list, with one entry an example")
    return batch, {name: list(text) for name, text in texts.items()}


def _stack(examples: Sequence[Any], indices: Sequence[int]) -> Fields:
    rows = [_call_for_example(i, example_fields, e) for i, e in zip(indices, examples, strict=True)]
    shapes = [map_arrays(lambda _, array: array.shape, arrays) for arrays, _ in rows]
    for index, own in zip(indices, shapes, strict=True):
        if own != shapes[0]:
            problem = f"it has shapes {own}, but example {indices[0]} has {shapes[0]}"
            raise ExampleError(index, f"{problem}. Pad them in the source's collate(examples)")
    texts = {name: [own.get(name) for _, own in rows] for name in rows[0][1]}
    return _stacked([arrays for arrays, _ in rows]), texts


def _stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    return np.stack(rows)


def _as_list(examples: Any, count: int) -> list[Any]:
    if not isinstance(examples, Mapping):
        return list(examples)
    return [{key: rows[i] for key, rows in examples.items()} for i in range(count)]


def check_labels(batch: Batch, indices: Sequence[int], num_classes: int | None) -> None:
    """JAX would clamp a label that is out of range, and train on."""
    if num_classes is None:
        return
    for key in ("label", "targets"):
        if not isinstance(labels := batch.get(key), np.ndarray) or not labels.size:
            continue
        if key == "label" and labels.ndim == 1:
            return _check_range(key, labels, indices, num_classes)
        if labels.dtype.kind in "iu":  # floats may be soft labels
            _check_range(key.removesuffix("s"), labels, indices, num_classes)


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
    if not isinstance(labels, np.ndarray) or labels.ndim != 1 or labels[0] == labels[-1]:
        return
    rises = np.diff(labels[1:].astype(np.float64))
    if rises.any() and (rises.min() >= 0 or rises.max() <= 0):
        log.warning(
            f"{key} takes the first {count:,} examples of a set that seems sorted by class, and so "
            "misses classes. Shuffle the set, or use all of it."
        )


def _call_for_example(index: int, function: Any, *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        raise ExampleError(index, describe(error)) from error


def example_fields(example: Any) -> Fields:
    arrays, texts = to_fields(_as_dict(example))
    for name in texts:  # text never reaches the task
        if name in ("inputs", "label", "targets") or arrays.keys() <= {"label"}:
            raise UsageError(f"{name!r} isn't numeric. Convert it in the source or in its collate")
    return arrays, texts


def _as_dict(example: Any) -> Mapping[str, Any]:
    if example is None:
        raise UsageError("it is None. After Grain's filter(), add to_iter_dataset()")
    if isinstance(example, tuple | list) and len(example) == 2:
        return {"inputs": example[0], "label": example[1]}
    if not isinstance(example, Mapping):
        raise UsageError(f"expected a dict or (inputs, label), not a {type(example).__name__}")
    return example
