"""Bringing arrays and stats to the host, and merging stats across ranks and steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from trainkeel.base.arrays import is_array, spans_ranks, to_numpy, widen
from trainkeel.base.errors import RunError
from trainkeel.base.tree import leaves, map_leaves
from trainkeel.base.undo import after_job
from trainkeel.cluster.peers import Peers
from trainkeel.stats import LatestValue, Loss, Stat, Stats, Summary

Piece = tuple[tuple[int, ...], np.ndarray]  # where a shard starts, and its values


class BySlice(list[Any]):
    """A rank's stats of some slices. All ranks' are merged in the order of their `numbers`."""

    def __init__(self, parts: dict[int, Any]) -> None:
        super().__init__(parts.values())
        self.numbers = list(parts)


@dataclass
class _Apart(Stat):
    slices: list[Any]  # each is a number and a packed stat


def fetch(
    value: Any, peers: Peers, label: str, share: bool = True, copy: bool = True
) -> np.ndarray:
    """Returns any array whole, with no device collective. If it spans ranks, all must call this.

    Without `share`, only rank 0 gets such an array, and the others get an empty one.
    """
    if not spans_ranks(value):
        return to_numpy(value, copy)
    if hasattr(value, "device_mesh"):
        if all(placement.is_replicate() for placement in value.placements):
            return to_numpy(value.to_local())
        local = _torch_pieces(value)
    elif value.is_fully_replicated:
        return np.asarray(value.addressable_data(0))
    else:
        local = _jax_pieces(value)
    pieces = peers.fold(f"fetch {label}", local, list.__add__, share=share)
    if peers.rank > 0 and not share:
        return np.empty(0)
    whole = np.empty(tuple(value.shape), pieces[0][1].dtype)
    if sum(piece.size for _, piece in pieces) != whole.size:
        raise ValueError(f"{label} has shards on ranks outside this group")
    for start, piece in pieces:
        whole[tuple(slice(i, i + n) for i, n in zip(start, piece.shape, strict=True))] = piece
    return whole


def _jax_pieces(value: Any) -> list[Piece]:
    return [
        (tuple(span.start or 0 for span in shard.index), np.asarray(shard.data))
        for shard in value.addressable_shards
        if shard.replica_id == 0
    ]


def _torch_pieces(value: Any) -> list[Piece]:
    mesh = value.device_mesh
    start, size = [0] * value.ndim, list(value.shape)
    for placement, ranks, at in zip(
        value.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if placement.is_shard():  # cut as torch.chunk does
            axis = placement.dim
            chunk = -(-size[axis] // ranks)
            start[axis] += min(at * chunk, size[axis])
            size[axis] = max(0, min(chunk, size[axis] - at * chunk))
        elif not placement.is_replicate():
            raise ValueError(f"can't read a DTensor placed as {placement}: redistribute it first")
        elif at > 0:
            return []
    return [(tuple(start), to_numpy(value.to_local()))]


def merge(first: Stats, second: Stats) -> Stats:
    return first | {k: first[k].merge(v) if k in first else v for k, v in second.items()}


def gather(steps: Sequence[Stats], peers: Peers, share: bool = True) -> list[Stats]:
    """Returns each step's stats over all ranks, on the host.

    Steps stay apart so that callers add them in step order: the rounding then doesn't depend on
    where a checkpoint fell. Without `share`, only rank 0's result is over all ranks.
    """
    shares = [own_share(stats, peers) for stats in steps]
    if peers.size == 1:
        return [_in_order(own) for own in shares]

    def combine(left: list, right: list) -> list:
        return [pack(merge(unpack(a), unpack(b))) for a, b in zip(left, right, strict=True)]

    merged = peers.fold("stats", [pack(own) for own in shares], combine, share=share)
    return [_in_order(unpack(step)) for step in merged]


def report(stats: Stats) -> dict[str, Any]:
    """A stat may compute its value in any framework."""
    values = {k: v for name, stat in stats.items() for k, v in stat.report(name).items()}
    return {key: to_numpy(value)[()] if is_array(value) else value for key, value in values.items()}


def finite_or_none(value: Any) -> Any:
    """Returns a scalar of any framework as a Python number, or None, since JSON has no NaN."""
    number = None if value is None else to_numpy(value).item()
    return number if number is not None and np.isfinite(number) else None


def summaries(stats: Stats) -> dict[str, Summary]:
    """Returns one step's summaries, from its last microbatch."""
    latest = {name: v[-1] if isinstance(v, list) else v for name, v in stats.items()}
    return {name: value for name, value in latest.items() if isinstance(value, Summary)}


def non_finite_losses(stats: Stats) -> list[str]:
    losses = [name for name, stat in stats.items() if name == "loss" or isinstance(stat, Loss)]
    return [name for name in losses if not all(map(_is_finite, vars(stats[name]).values()))]


def _is_finite(value: Any) -> Any:
    finite = np.isfinite(value)
    return finite.all() if finite.ndim else finite  # `all` takes most of the time for a scalar


def pack(stats: Stats) -> dict[str, Any]:
    """Returns host stats as plain data."""
    return {name: [type(stat).__qualname__, vars(stat)] for name, stat in stats.items()}


def unpack(packed: dict[str, Any]) -> Stats:
    return {name: _stat_class(kind)(**fields) for name, (kind, fields) in packed.items()}


def own_share(stats: Stats, peers: Peers) -> Stats:
    """Returns what this rank adds to a step's stats, on the host."""
    share: Stats = {}
    for name, value in stats.items():
        parts = value if isinstance(value, list) else [value]
        if isinstance(parts[0], Summary):
            continue
        if not isinstance(parts[0], Stat):
            raise RunError(
                f"the step returned a {type(parts[0]).__name__} for {name!r}. "
                "Wrap it in a class from trainkeel.stats, such as Mean(total, weight)."
            )
        read = partial(fetch, peers=peers, label=name, copy=False)  # the runtime has copied it
        if isinstance(value, BySlice):
            apart = zip(value.numbers, parts, strict=True)
            share[name] = _Apart([[n, pack({name: part.on_host(read)})] for n, part in apart])
            continue
        merged = _merge(parts, read)
        # A value that spans ranks is already global, so only one rank may count it.
        is_global = peers.size > 1 and any(map(spans_ranks, vars(parts[0]).values()))
        if peers.rank == 0 if is_global else peers.data.counted:
            share[name] = merged
    return share


def _in_order(stats: Stats) -> Stats:
    for name, stat in stats.items():
        if isinstance(stat, _Apart):
            parts = sorted(stat.slices, key=lambda pair: pair[0])
            stats[name] = reduce(_merge_two, (unpack(part)[name] for _, part in parts))
    return stats


@cache
def _stat_class(name: str) -> type[Stat]:
    """Only classes that are already defined: a name from a file must never cause an import."""
    after_job(_stat_class.cache_clear)  # a notebook may define it again, and the latest counts
    matches = [*{k.__module__: k for k in subclasses(Stat) if k.__qualname__ == name}.values()]
    if len(matches) != 1:
        raise RunError(f"expected one Stat class named {name}, but found {len(matches)}")
    return matches[0]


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
        """Yields the stats that the steps would have given one at a time."""
        return (_at(self.stats, index) for index in range(self.steps))

    def by_step(self, name: str) -> Stat | None:
        """Returns a stat that is merged over the microbatches, and not over the steps."""
        parts = [part for _, part in leaves(self.stats.get(name, []))]
        return _merge(parts) if parts else None

    def only(self, name: str) -> "Stacked":
        return replace(self, stats={k: v for k, v in self.stats.items() if k == name})

    def merged_into(self, window: Stats) -> Stats:
        """Returns the same bits as merging one step at a time would."""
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


def _merge(parts: list[Stat], read: Callable[[Any], np.ndarray] = np.asarray) -> Stat:
    return reduce(_merge_two, (part.on_host(read) for part in parts))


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
