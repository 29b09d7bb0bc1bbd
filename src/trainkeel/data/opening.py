"""From a `data` config to sets that are ready to read."""

import logging
import sys
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.cluster.peers import Peers
from trainkeel.data.inspection import is_stream, probed
from trainkeel.data.readers.sets import leaked_file, recording_divisions
from trainkeel.data.reading import traits_of, warn_if_sorted
from trainkeel.data.source import Data, Wrapper
from trainkeel.data.stream import Stream
from trainkeel.data.workers import InWorkers, Recipe, Workers

log = logging.getLogger(__name__)


def open_data(
    node: dict[str, Any],
    derived: dict[str, Any] | None,
    peers: Peers,
    on_failure: ExitStack,
    seed: int = 0,
    global_batches: bool = False,
    **offered: Any,
) -> Data:
    """All ranks must call this. Any data config may have `workers` and `keep_dtypes`.

    The builder gets `derived`, and each of the plain data in `offered`, if it has such an argument.
    """
    node = dict(node)
    count, kept = node.pop("workers", 0), node.pop("keep_dtypes", [])
    recipe = Recipe(node, offered | {"derived": derived}, kept, seed)
    had_torch = "torch" in sys.modules
    with recording_divisions() as divisions:
        data, drawn = recipe.build()
    for division in divisions if derived is None else ():  # only training has none
        if (file := leaked_file(division, division)) and node.get("eval_path", "") == node.get(
            "path"
        ):
            log.warning(
                "data.eval_path is data.path, so the scores are those of the training data."
            )
        elif file:
            raise UsageError(
                f"data.path and data.eval_path both have {file}, so the scores would be those of "
                "the training data. Leave data.eval_path out, and a part is held out."
            )
    recipe = recipe._replace(draws_from_torch="torch" in drawn)
    if recipe.draws_from_torch and not had_torch:  # the builder imported it, too late for the seed
        data, _ = recipe.build()
    if is_stream(data.train) and any(s is data.train for s in data.eval_sets.values()):
        raise UsageError("Training and evaluation each need a stream object of their own.")
    data = data.map(lambda name, source: open_source(source, name, peers, kept, seed))
    data = data.map(lambda name, source: probed(source, global_batches, name, recipe.seeds))
    if not count:
        return data
    if all(isinstance(source, Stream) for source in data.sets.values()):
        raise UsageError("data.workers can't read a stream, which has one order. Set it to 0.")
    workers = Workers(count, recipe)
    on_failure.callback(workers.kill)
    return data.map(lambda name, s: s if isinstance(s, Stream) else InWorkers(s, name, workers))


def open_source(
    source: Any, name: str, peers: Peers, keep_dtypes: Collection[str] = (), seed: int = 0
) -> Any:
    """Checks a source, and opens it if it is a stream. All ranks must call this."""
    if isinstance(source, Stream):
        return source
    if is_stream(source):
        return Stream(source, name, peers, keep_dtypes, seed)
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        kind = type(source).__name__
        raise UsageError(f"The {name} set, a {kind}, needs __len__ and __getitem__.")
    if len(source) == 0:
        raise UsageError(f"The {name} set is empty. Check the data config.")
    if len(source) == sys.maxsize:  # how Grain says "for ever"
        raise UsageError(f"The {name} set is endless. Leave repeat() out: epochs follow anyway.")
    return Wrapper(source, keep_dtypes=keep_dtypes) if keep_dtypes else source


class FirstExamples:
    """For train.overfit: the source's first `count` examples, never augmented."""

    def __init__(self, source: Any, count: int) -> None:
        self.keep_dtypes = getattr(source, "keep_dtypes", ())
        self.collate, self.probed_traits = getattr(source, "collate", None), traits_of(source)
        if isinstance(source, Stream):
            if source.divided:
                raise UsageError("The ranks' streams have no one first batch. Use one process.")
            source = source.first(count)
        warn_if_sorted(source, count, "train.overfit")
        self._source, self._count = source, min(count, len(source))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if (generators := self.probed_traits.generators) and generators.drawn:
            generators.seed(index)  # the same numbers in every epoch
        return self._source[index]
