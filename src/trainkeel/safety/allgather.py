"""Host values from all ranks, reduced or concatenated exactly."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np

from trainkeel.base.arrays import is_array, like, spans_ranks, to_numpy, widen
from trainkeel.base.tree import KeyPath, children, leaves, map_leaves
from trainkeel.base.wire import is_numeric
from trainkeel.cluster.collective import collective_call
from trainkeel.cluster.peers import Peers

Op = Literal["max", "min", "sum", "mean", "concat"]
_UFUNCS: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum, "sum": np.add, "mean": np.add}


class StatsAllgather:
    def __init__(self, peers: Peers, group: Any = None, timeout: float | None = None) -> None:
        """`group` is a list of ranks or a torch ProcessGroup. Only its members call `gather`."""
        self.peers = peers if group is None else peers.subgroup(group)
        if timeout is not None:
            self.peers = self.peers.fork()
            self.peers.timeout = timeout

    def gather(
        self,
        values: Any,
        op: Op,
        elementwise: bool = False,
        label: str = "stats",
        share: bool = True,
    ) -> Any:
        """Returns `values` with each leaf replaced by its result over all ranks.

        A leaf is a number, a list of numbers, an array, or None if this rank has no rows. All
        ranks' rows are pooled and then reduced, and a number counts as one row. With `elementwise`,
        each rank's whole array is one row, so the result has its shape. Without `share`, only the
        first rank gets the result, and the others get None.
        """
        label = f"{label} ({op})"

        def summarise() -> dict[str, Any]:
            if op != "concat" and op not in _UFUNCS:
                raise ValueError(f"op must be concat or one of {list(_UFUNCS)}, not {op!r}")
            named = {_subscripts(path): leaf for path, leaf in leaves(values, _children)}
            return {key: _partial(key, leaf, op, elementwise) for key, leaf in named.items()}

        mine = collective_call(self.peers, label, summarise)
        totals = self.peers.fold(label, mine, partial(_combine, op), share=share)
        if self.peers.rank > 0 and not share:
            return None
        return map_leaves(partial(_result, op, totals), values, _children)


class LocalStats(StatsAllgather):
    """Reduces each rank's own values, without communication."""

    def __init__(self) -> None:
        super().__init__(Peers())


def _is_number(value: Any) -> bool:
    return isinstance(value, bool | int | float | np.number | np.bool_)


def _children(value: Any) -> Mapping[Any, Any] | None:
    """A list of numbers is one leaf."""
    return None if isinstance(value, list) and all(map(_is_number, value)) else children(value)


def _subscripts(path: KeyPath) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _partial(key: str, leaf: Any, op: Op, elementwise: bool) -> list | None:
    """Reduces this rank's rows, and returns the result with their number."""
    if leaf is None:
        return None
    if spans_ranks(leaf):
        raise TypeError(f"values{key} already spans ranks: pass this rank's own part")
    supported = _is_number(leaf) or is_array(leaf) or isinstance(leaf, list)
    rows = to_numpy(leaf) if supported else None
    if rows is None or not is_numeric(rows.dtype) or rows.dtype.kind == "c":
        raise TypeError(f"values{key} is a {type(leaf).__name__} that isn't made of real numbers")
    if elementwise or rows.ndim == 0:
        rows = rows[None]
    if len(rows) == 0:
        return None
    if op in ("sum", "mean"):
        rows = widen(rows)
    return [rows if op == "concat" else np.asarray(_UFUNCS[op].reduce(rows)), len(rows)]


def _combine(op: Op, left: dict[str, Any], right: dict[str, Any]) -> dict[str, Any]:
    if odd := sorted(left.keys() ^ right.keys()):
        raise ValueError(f"only some ranks have values{odd[0]}")
    for key, theirs in right.items():
        ours = left[key]
        if ours is None or theirs is None:
            left[key] = ours or theirs
        elif op == "concat":
            left[key] = [np.concatenate([ours[0], theirs[0]]), ours[1] + theirs[1]]
        elif ours[0].shape != theirs[0].shape:
            raise ValueError(f"rows of values{key} are {ours[0].shape} and {theirs[0].shape}")
        else:
            left[key] = [np.asarray(_UFUNCS[op](ours[0], theirs[0])), ours[1] + theirs[1]]
    return left


def _result(op: Op, totals: dict[str, Any], path: KeyPath, value: Any) -> Any:
    """Returns the result for one leaf, as the same kind of value as this rank passed."""
    if (combined := totals[_subscripts(path)]) is None:
        return value if op == "concat" else None
    total, rows = combined
    result = np.asarray(total / rows) if op == "mean" else total
    if value is None or isinstance(value, np.generic):
        return result[()]
    return like(value, result) if is_array(value) else result.tolist()
