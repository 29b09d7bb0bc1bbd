"""Bringing steps' stats to the host, and merging them across ranks and steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from trainkeel.base.arrays import is_array, spans_ranks, to_numpy, widen
from trainkeel.base.errors import RunError
from trainkeel.base.tree import leaves, map_leaves
from trainkeel.cluster.peers import Peers
from trainkeel.cluster.shards import fetch
from trainkeel.stats import LatestValue, Loss, Stat, Stats, Summary


def merge(first: Stats, second: Stats) -> Stats:
    return first | {k: first[k].merge(v) if k in first else v for k, v in second.items()}


def gather(steps: Sequence[Stats], peers: Peers, share: bool = True) -> list[Stats]:
    """Each step's stats over all ranks, on the host.

    Steps stay apart so that callers add them in step order: the rounding then doesn't depend on
    where a checkpoint fell. Without `share`, only rank 0's result is over all ranks.
    """
    shares = [_share(stats, peers) for stats in steps]
    if peers.size == 1:
        return shares

    def combine(left: list, right: list) -> list:
        return [pack(merge(unpack(a), unpack(b))) for a, b in zip(left, right, strict=True)]

    merged = peers.fold("stats", [pack(own) for own in shares], combine, share=share)
    return [unpack(step) for step in merged]


def report(stats: Stats) -> dict[str, Any]:
    """A stat may compute its value in any framework."""
    values = {k: v for name, stat in stats.items() for k, v in stat.report(name).items()}
    return {key: to_numpy(value)[()] if is_array(value) else value for key, value in values.items()}


def finite_or_none(value: Any) -> Any:
    """A scalar of any framework as a Python number, or None, since JSON has no NaN."""
    number = None if value is None else to_numpy(value).item()
    return number if number is not None and np.isfinite(number) else None


def summaries(stats: Stats) -> dict[str, Summary]:
    """Those of one step. Of several microbatches, the last one's."""
    latest = {name: v[-1] if isinstance(v, list) else v for name, v in stats.items()}
    return {name: value for name, value in latest.items() if isinstance(value, Summary)}


def non_finite_losses(stats: Stats) -> list[str]:
    losses = {k: s for k, s in stats.items() if k == "loss" or isinstance(s, Loss)}
    return [k for k, s in losses.items() if not all(np.isfinite(v).all() for v in vars(s).values())]


def pack(stats: Stats) -> dict[str, Any]:
    """Host stats as plain data."""
    return {name: [type(stat).__qualname__, vars(stat)] for name, stat in stats.items()}


def unpack(packed: dict[str, Any]) -> Stats:
    return {name: _stat_class(kind)(**fields) for name, (kind, fields) in packed.items()}


def _share(stats: Stats, peers: Peers) -> Stats:
    share = {}
    for name, value in stats.items():
        parts = value if isinstance(value, list) else [value]
        if isinstance(parts[0], Summary):
            continue
        if not isinstance(parts[0], Stat):
            raise RunError(
                f"the step returned a {type(parts[0]).__name__} for {name!r}. "
                "Wrap it in a class from trainkeel.stats, such as Mean(total, weight)."
            )
        read = partial(fetch, peers=peers, label=name)
        merged = reduce(lambda a, b: a.merge(b), (part.on_host(read) for part in parts))
        # A value that spans ranks is already global, so only one rank may count it.
        is_global = any(map(spans_ranks, vars(parts[0]).values()))
        if peers.rank == 0 if is_global else peers.data.counted:
            share[name] = merged
    return share


_classes: dict[str, type[Stat]] = {}


def _stat_class(name: str) -> type[Stat]:
    """Only classes that are already defined: a name from a file must never cause an import."""
    if name not in _classes:
        matches = [kind for kind in subclasses(Stat) if kind.__qualname__ == name]
        if len(matches) != 1:
            raise RunError(f"expected one Stat class named {name}, but found {len(matches)}")
        _classes[name] = matches[0]
    return _classes[name]


def subclasses(base: type) -> Iterator[Any]:
    kind: type
    for kind in base.__subclasses__():
        yield kind
        yield from subclasses(kind)


@dataclass
class Stacked:
    """A Stat's fields have a first axis, of `steps` or more. A Summary is the last step's."""

    stats: Stats
    steps: int

    def on_host(self) -> "Stacked":
        return Stacked(_map_fields(lambda a: to_numpy(a)[: self.steps], self.stats), self.steps)

    def each(self) -> Iterator[Stats]:
        """The stats that the steps would have given one at a time."""
        return (_at(self.stats, index) for index in range(self.steps))

    def by_step(self, name: str) -> Stat | None:
        """Merged over the microbatches only."""
        parts = [part for _, part in leaves(self.stats.get(name, []))]
        return _merge(parts) if parts else None

    def only(self, name: str) -> "Stacked":
        return replace(self, stats={k: v for k, v in self.stats.items() if k == name})

    def merged_into(self, window: Stats) -> Stats:
        """With the bits that merging a step at a time gives."""
        merged = dict(window)
        for name, value in self.stats.items():
            parts = [part for _, part in leaves(value)]  # one a microbatch
            if not isinstance(parts[0], Summary):
                merged[name] = self._fold([window[name]] if name in window else [], parts)
        return merged

    def _fold(self, before: list[Stat], parts: list[Stat]) -> Stat:
        kind = type(parts[0])
        if (kind.merge, kind.on_host) == (Stat.merge, Stat.on_host):
            fields = {}
            for key, column in vars(_merge(parts)).items():
                head = [np.asarray(getattr(stat, key))[None] for stat in before]
                # `accumulate` adds in order, where `sum` would add in pairs.
                fields[key] = np.add.accumulate(np.concatenate([*head, widen(column)]))[-1]
            return kind(**fields)
        steps = range(self.steps - 1 if kind is LatestValue else 0, self.steps)
        return reduce(_merge_two, [*before, *(_merge(_at(parts, index)) for index in steps)])


def _merge(parts: list[Stat]) -> Stat:
    return reduce(_merge_two, (part.on_host(np.asarray) for part in parts))


def _merge_two(first: Stat, second: Stat) -> Stat:
    return first.merge(second)


def _at(stats: Any, index: int) -> Any:
    return _map_fields(lambda array: array[index], stats)


def _map_fields(change: Any, stats: Any) -> Any:
    def changed(_: Any, stat: Any) -> Any:
        if not isinstance(stat, Stat):
            return stat
        return type(stat)(**{k: v if v is None else change(v) for k, v in vars(stat).items()})

    return map_leaves(changed, stats)
