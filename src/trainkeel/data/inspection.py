"""A first look at the data: the form of its examples."""

import logging
from typing import Any

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.data.fields import arrays_by_name
from trainkeel.data.reading import augments, read
from trainkeel.data.source import Batch, Data, DataSpec
from trainkeel.data.stream import Stream
from trainkeel.data.traits import traits_of

log = logging.getLogger(__name__)


def inspect_data(data: Data) -> DataSpec:
    """Takes the shapes from the first training example."""
    if callable(getattr(data.train, "augment", None)) and not augments(data.train):
        log.info("The train set's augment doesn't take (example, rng), so it is left alone.")
    batch, *_ = firsts = [
        arrays_by_name(_first(name, source)) for name, source in data.sets.items()
    ]
    known = {key for first in firsts for key in first}
    for key in set(getattr(data.train, "keep_dtypes", ())) - known:
        raise UsageError(f"data.keep_dtypes: no example has {key}. {did_you_mean(key, known)}")
    if "mask" in known:
        raise UsageError("'mask' is the batch's mask of real rows. Give your field another name.")
    traits = traits_of(next(iter(data.sets.values())))
    varying = {axis for group in traits.padding.groups for axis in group}
    shapes = {
        key: tuple(traits.max_length if (key, i) in varying else n for i, n in enumerate(a.shape))[
            1:
        ]
        for key, a in batch.items()
    }
    dtypes = {key: array.dtype.name for key, array in batch.items()}
    scale = {k: v for k, v in (data.derived or {}).items() if k in ("label_mean", "label_std")}
    return DataSpec(
        shapes, dtypes, data.num_classes, data.class_names, lengths_vary=bool(varying), **scale
    )


def _first(name: str, source: Any) -> Batch:
    if isinstance(source, Stream):
        return source.example
    return read(source, [0], [[0]] if name == "train" and augments(source) else None)
