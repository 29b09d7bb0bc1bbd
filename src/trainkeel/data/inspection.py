"""Reading a few examples at the start, to learn their shapes and how a source must be read."""

import copy
import logging
from contextlib import suppress
from typing import Any

from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.base.rng import drawn_since, preserve_rng_state, rng_states, seed_for_example
from trainkeel.data.batches import Shuffled
from trainkeel.data.fields import arrays_by_name
from trainkeel.data.generators import Generators
from trainkeel.data.padding import POWERS_OF_TWO, learn_padding
from trainkeel.data.reading import Traits, assemble, augments, collates, fetch, read, traits_of
from trainkeel.data.source import Batch, Data, DataSpec, Wrapper, may_draw
from trainkeel.data.stream import Stream

log = logging.getLogger(__name__)

PROBED = 16


def probed(source: Any, global_batches: bool, name: str = "eval", label: Any = None) -> Any:
    """Returns the opened `source`, with its `Traits`. `global_batches` is the runtime's."""
    if isinstance(source, Stream):
        if collates(source) and (examples := source.first(PROBED)):
            with preserve_rng_state():
                seed_for_example("probe")
                source.probed_traits = _probe_collate(source, examples, global_batches, name)
        return source
    indices, traits = Shuffled(len(source), 0).indices(0, PROBED).tolist(), Traits()
    seeds = [[index] for index in indices] if name == "train" else None
    with preserve_rng_state():
        seed_for_example("probe")
        before = rng_states()
        if collates(source):
            traits = _probe_collate(source, fetch(source, indices, seeds), global_batches, name)
        else:
            with suppress(Exception):  # the step that reads a bad example reports it
                fetch(source, indices, seeds)
        draws = drawn_since(before)
    if draws or may_draw(source):  # searched only now, as a source may make one at its first read
        traits = traits._replace(generators=Generators(source, [name, label]))
    return source if traits == Traits() else Wrapper(source, probed_traits=traits)


def _probe_collate(source: Any, examples: list[Any], global_batches: bool, name: str) -> Traits:
    def collate(some: list[Any]) -> Any:
        return assemble(source, [copy.deepcopy(example) for example in some], ())[0]

    padding = learn_padding(collate(examples), [collate([example]) for example in examples])
    longest = most if isinstance(most := getattr(source, "max_length", None), int) else None
    traits = traits_of(source)._replace(padding=padding, max_length=longest)
    if not global_batches:
        return traits
    if isinstance(source, Stream) and source.divided and (padding.groups or padding.rowless):
        raise UsageError(
            f"JAX's ranks need batches of one shape, and each has its own part of the {name} "
            "stream. Have collate give a row for each example, padded to one length."
        )
    buckets = list(getattr(source, "length_buckets", [*POWERS_OF_TWO, longest or 0]))
    if padding.fillers and buckets:
        fillers = ", ".join(f"{key} with {value}" for key, value in sorted(padding.fillers.items()))
        log.info(f"To compile for few lengths, {name} batches are padded further: {fillers}.")
    return traits._replace(buckets=buckets)


def inspect_data(data: Data) -> DataSpec:
    """Takes the shapes from the first training example."""
    if callable(getattr(data.train, "augment", None)) and not augments(data.train):
        log.info("The train set's augment doesn't take (example, rng), so it is left alone.")
    batch, *_ = firsts = [_first_example(name, source) for name, source in data.sets.items()]
    known = {key for first in firsts for key in first}
    for key in set(getattr(data.train, "keep_dtypes", ())) - known:
        raise UsageError(f"data.keep_dtypes: no example has {key}. {did_you_mean(key, known)}")
    if "mask" in known:
        raise UsageError("'mask' is the batch's mask of real rows. Give your field another name.")
    traits = traits_of(next(iter(data.sets.values())))
    varying = {axis for group in traits.padding.groups for axis in group}

    def shape(key: str) -> tuple[Any, ...]:
        lengths = enumerate(batch[key].shape)
        return tuple(traits.max_length if (key, axis) in varying else n for axis, n in lengths)[1:]

    shapes = {key: shape(key) for key in batch}
    dtypes = {key: array.dtype.name for key, array in batch.items()}
    scale = {k: v for k, v in (data.derived or {}).items() if k in ("label_mean", "label_std")}
    return DataSpec(
        shapes, dtypes, data.num_classes, data.class_names, lengths_vary=bool(varying), **scale
    )


def _first_example(name: str, source: Any) -> Batch:
    if isinstance(source, Stream):
        return arrays_by_name(source.example)
    return arrays_by_name(read(source, [0], [[0]] if name == "train" else None))
