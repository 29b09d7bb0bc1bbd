"""A first look at the data: the form of its examples, and whether they repeat."""

import logging
from typing import Any

from trainkeel.base import chance, wire
from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.data.reading import augments, read
from trainkeel.data.source import Batch, Data, DataSpec
from trainkeel.data.stream import Stream
from trainkeel.data.workers import InWorkers

log = logging.getLogger(__name__)


def inspect_data(data: Data) -> DataSpec:
    """Takes the shapes from the first training example."""
    if callable(getattr(data.train, "augment", None)) and not augments(data.train):
        log.info("The train set's augment doesn't take (example, rng), so it is left alone.")
    batch, *_ = firsts = [_first(name, source) for name, source in data.sets.items()]
    known = {key for first in firsts for key in first}
    for key in set(getattr(data.train, "keep_dtypes", ())) - known:
        raise UsageError(f"data.keep_dtypes: no example has {key}. {did_you_mean(key, known)}")
    shapes = {key: array.shape[1:] for key, array in batch.items()}
    dtypes = {key: array.dtype.name for key, array in batch.items()}
    return DataSpec(shapes, dtypes, data.num_classes, data.class_names)


def _first(name: str, source: Any) -> Batch:
    """Asks twice, and warns of a source whose examples a resume wouldn't get again."""
    if isinstance(source, Stream):
        return source.example
    before, seeds = chance.states(), [[0]] if name == "train" and augments(source) else None
    first = read(source, [0], seeds)
    digest = wire.digest(first)  # now, since a source may fill the same buffer again
    differs = wire.digest(read(source, [0], seeds)) != digest
    mend = "Move that into its augment(example, rng) method." if name == "train" else "Remove that."
    if drawn := chance.drawn_since(before):
        if drawn != ["torch"] and not isinstance(source, InWorkers):
            chance.share_with_a_source()
        log.warning(
            f"The {name} set draws from a global random generator, so runs won't repeat or "
            f"resume exactly. {mend}"
        )
    elif differs:
        log.warning(
            f"The {name} set gave another example when it was asked for the same one twice, so a "
            f"resume won't be exact. It probably has a random generator of its own. {mend}"
        )
    return first
