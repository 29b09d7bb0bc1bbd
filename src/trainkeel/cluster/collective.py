"""Calls that succeed on every rank, or raise the same error on every rank."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from trainkeel.base import wire
from trainkeel.base.arrays import is_array, to_numpy
from trainkeel.base.errors import describe
from trainkeel.base.tree import children, leaves
from trainkeel.cluster.peers import CollectiveError, Peers, name_ranks

T = TypeVar("T")

MOST_VALUES_SHOWN = 8  # limits a message when every rank has a different value


def propagate_error(peers: Peers, label: str, error: str | None) -> None:
    """Raises on every rank if any rank passes an error text."""
    if error is not None and not isinstance(error, str):
        error = f"passed a {type(error).__name__} instead of an error text or None"
    groups = _checked(peers).tally(label, error, most=MOST_VALUES_SHOWN)
    if failures := [group for group in groups if group.value is not None]:
        lines = [f"{label} failed on {name_ranks(g.ranks, g.size)}: {g.value}" for g in failures]
        blamed = sorted(rank for group in failures for rank in group.ranks)
        raise CollectiveError("\n".join(lines), blamed)


def collective_call(peers: Peers, label: str, function: Callable[[], T]) -> T:
    """Runs `function` on every rank, and returns this rank's result."""
    _checked(peers)
    try:
        result = function()
    except Exception as cause:
        try:
            propagate_error(peers, label, describe(cause))
        except CollectiveError as shared:
            raise shared from cause
    else:
        propagate_error(peers, label, None)
    return result


def rank_zero_call(peers: Peers, label: str, function: Callable[[], T]) -> T:
    """Runs `function` on rank 0, and returns its result, which must be plain data, on all."""
    data = collective_call(peers, label, lambda: b"" if peers.rank else wire.encode(function()))
    return wire.decode(peers.fold(label, data, lambda first, _: first))


def rank_zero_record(
    peers: Peers, label: str, read: Callable[[], Any], own: Mapping[str, int]
) -> Any:
    """As `rank_zero_call`, for a dict (or None) in which some lists have an entry for each rank.

    `own` gives their keys, each with this rank's index. A rank gets only that entry and the first,
    and None for the rest, so that what it receives doesn't grow with the job.
    """
    lists: dict[str, list[Any]] = {}

    def common() -> list[Any]:
        record = read()
        for key in own if record else ():
            if isinstance(record.get(key), list) and len(record[key]) > 1:
                lists[key], record[key] = record[key], record[key][:1]
        return [record, {key: len(entries) for key, entries in lists.items()}]

    def entry(asked: list[Any]) -> Any:
        return lists[asked[0]][asked[1]]

    record, lengths = rank_zero_call(peers, label, common)
    for key, length in lengths.items():
        index = own[key] if own[key] < length else 0  # fewer ranks may have saved it
        record[key] += [None] * (length - 1)
        record[key][index] = peers.ask(label, [key, index], entry)
    return record


def share_out(peers: Peers, label: str, function: Callable[[], list[T]]) -> list[T]:
    """Runs `function` on rank 0, and gives each rank its share of the items, all plain data."""
    items = collective_call(peers, label, lambda: [] if peers.rank else function())
    ranks = range(0 if peers.rank else peers.size)
    return peers.scatter(label, [items[rank :: peers.size] for rank in ranks])


def assert_same(peers: Peers, label: str, value: Any) -> None:
    """Raises on every rank, naming who differs and in which key, unless all hold equal values."""
    digests = collective_call(peers, label, lambda: _digests(value))
    if len(peers.tally(label, wire.digest(digests), most=2)) == 1:
        return
    groups = peers.tally(label, digests, most=MOST_VALUES_SHOWN)
    usual, _, majority = max(groups, key=lambda group: group.size)
    lines, blamed = [], []
    for theirs, size, ranks in groups:
        if keys := [k for k in sorted({*usual, *theirs}) if usual.get(k) != theirs.get(k)]:
            where = f" in {', '.join(keys[:8])}" if any(keys) else ""
            who = f"{name_ranks(ranks, size)} from rank {majority[0]}"
            lines.append(f"{label} differs{where}: {who}")
            blamed += ranks
    raise CollectiveError("\n".join(lines), sorted(blamed))


def _checked(peers: Peers) -> Peers:
    if not isinstance(peers, Peers):
        raise CollectiveError(f"expected Peers from a backend's connect(), not {peers!r}")
    return peers


def _digests(value: Any) -> dict[str, str]:
    """Returns a hash of each leaf, under a name such as `layers[0].width`."""
    return {
        "".join(path).removeprefix("."): wire.digest(to_numpy(leaf) if is_array(leaf) else leaf)
        for path, leaf in leaves(value, _labelled_children)
    }


def _labelled_children(value: Any) -> dict[str, Any] | None:
    """An empty container is a leaf, so that it differs from a missing one."""
    if not (branch := children(value)):
        return None
    if not isinstance(value, Mapping):
        return {f"[{index}]": item for index, item in branch.items()}
    return {
        f".{key}" if isinstance(key, str) and "." not in key else f".[{key!r}]": branch[key]
        for key in sorted(branch, key=repr)
    }
