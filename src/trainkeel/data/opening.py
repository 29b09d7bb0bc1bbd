"""From a `data` config to sets that are ready to read."""

import sys
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from trainkeel.base import chance
from trainkeel.base.errors import UsageError
from trainkeel.cluster.peers import Peers
from trainkeel.config.build import build
from trainkeel.config.keys import flatten
from trainkeel.data.libraries import adapt, is_stream
from trainkeel.data.narrowing import Keeping
from trainkeel.data.probing import probed
from trainkeel.data.source import Data
from trainkeel.data.stream import Stream
from trainkeel.data.workers import InWorkers, Recipe, Workers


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
    offered["derived"] = derived
    node = dict(node)
    count, kept = node.pop("workers", 0), node.pop("keep_dtypes", [])
    chance.seed_for_building(seed, "data")
    before = chance.states()
    data = adapt(build("data", node, **offered), kept)
    drawn = chance.drawn_since(before)
    if "torch" in drawn and "torch" not in before:  # the builder imported it, too late for the seed
        chance.seed_for_building(seed, "data")
        data = adapt(build("data", node, **offered), kept)
    if is_stream(data.train) and any(s is data.train for s in data.eval_sets.values()):
        raise UsageError("Training and evaluation each need a stream object of their own.")
    data = data.map(lambda name, source: open_source(source, name, peers, kept, seed))
    # A source's own generators are seeded anew, and the seeds that it was given must still count.
    label = sorted((k, v) for k, v in flatten(node).items() if "seed" in k.rpartition(".")[2])
    data = data.map(lambda name, source: probed(source, global_batches, name, label))
    if not count:
        return data
    if all(isinstance(source, Stream) for source in data.sets.values()):
        raise UsageError("data.workers can't read a stream, which has one order. Set it to 0.")
    workers = Workers(count, Recipe(node, offered, kept, seed, "torch" in drawn, label))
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
    return Keeping(source, keep_dtypes) if keep_dtypes else source
