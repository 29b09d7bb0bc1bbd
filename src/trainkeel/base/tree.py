"""Walking nested dicts, lists and tuples. A caller with other containers passes its `children`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

KeyPath = tuple[Any, ...]  # the keys and indices that lead from the root to a leaf
Children = Callable[[Any], Mapping[Any, Any] | None]  # a branch's by key, or None for a leaf


def children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, (dict, Mapping)):  # the first is far quicker to check
        return value
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def leaves(
    tree: Any, children: Children = children, path: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    if (branch := children(tree)) is None:
        yield path, tree
    else:
        for key, child in branch.items():
            yield from leaves(child, children, (*path, key))


def map_leaves(
    function: Callable[[KeyPath, Any], Any],
    tree: Any,
    children: Children = children,
    path: KeyPath = (),
    plain: bool = False,
) -> Any:
    """Returns the same dicts, lists and tuples, with `function(path, leaf)` in place of each leaf.

    Any mapping becomes a dict. A subclass of list or tuple keeps its type, unless `plain` is set.
    """
    if (branch := children(tree)) is None:
        return function(path, tree)
    mapped = {k: map_leaves(function, v, children, (*path, k), plain) for k, v in branch.items()}
    if not isinstance(tree, list | tuple):
        return mapped
    kind: Any = (list if isinstance(tree, list) else tuple) if plain else type(tree)
    return getattr(kind, "_make", kind)(mapped.values())  # _make builds a named tuple


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
