"""Trying a few examples at the start, to learn how a source must be read."""

import copy
import logging
from contextlib import suppress
from typing import Any

from trainkeel.base import chance
from trainkeel.base.errors import UsageError
from trainkeel.data.generators import Generators
from trainkeel.data.order import Shuffled
from trainkeel.data.padding import POWERS_OF_TWO, learn_padding
from trainkeel.data.reading import assemble, collates, fetch
from trainkeel.data.source import Wrapper, may_draw
from trainkeel.data.stream import Stream
from trainkeel.data.traits import Traits

log = logging.getLogger(__name__)

PROBED = 16


class Probed(Wrapper):
    def __init__(self, source: Any, traits: Traits) -> None:
        self._source, self.probed_traits = source, traits


def probed(source: Any, global_batches: bool, name: str = "eval", label: Any = None) -> Any:
    """The opened `source`, with its `Traits`. `global_batches` is the runtime's."""
    if isinstance(source, Stream):
        if collates(source) and (examples := source.first(PROBED)):
            with source.generators.preserved():
                source.generators.seed("probe")
                traits = _of_collate(source, examples, global_batches, name)
            source.probed_traits = traits._replace(generators=source.probed_traits.generators)
        return source
    indices, traits = Shuffled(len(source), 0).indices(0, PROBED).tolist(), Traits()
    seeds = [[index] for index in indices] if name == "train" else None
    with chance.kept():
        chance.seed_for_example("probe")
        before = chance.states()
        if collates(source):
            traits = _of_collate(source, fetch(source, indices, seeds), global_batches, name)
        else:
            with suppress(Exception):  # the step that reads a bad example reports it
                fetch(source, indices, seeds)
        draws = chance.drawn_since(before)
    if draws or may_draw(source):  # searched only now, as a source may make one at its first read
        traits = traits._replace(generators=Generators(source, [name, label]))
    return Probed(source, traits) if traits.generators or collates(source) else source


def _of_collate(source: Any, examples: list[Any], global_batches: bool, name: str) -> Traits:
    def collate(some: list[Any]) -> Any:
        return assemble(source, [copy.deepcopy(example) for example in some], ())[0]

    padding = learn_padding(collate(examples), [collate([example]) for example in examples])
    longest = most if isinstance(most := getattr(source, "max_length", None), int) else None
    if not global_batches:
        return Traits(padding=padding, max_length=longest)
    if isinstance(source, Stream) and source.divided and (padding.groups or padding.rowless):
        raise UsageError(
            f"JAX's ranks need batches of one shape, and each has its own part of the {name} "
            "stream. Have collate give a row for each example, padded to one length."
        )
    buckets = list(getattr(source, "length_buckets", [*POWERS_OF_TWO, longest or 0]))
    if padding.fillers and buckets:
        fillers = ", ".join(f"{key} with {value}" for key, value in sorted(padding.fillers.items()))
        log.info(f"To compile for few lengths, {name} batches are padded further: {fillers}.")
    return Traits(padding=padding, max_length=longest, buckets=buckets)
