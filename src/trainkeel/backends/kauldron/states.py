"""Kauldron's metric states: gathered to this process, and saved as plain data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from trainkeel.base.tree import children as container_children
from trainkeel.cluster.peers import Peers
from trainkeel.cluster.shards import fetch

T = TypeVar("T")


def localise(tree: T, peers: Peers) -> T:
    """Gathers each array onto one device of this process. All ranks must call this.

    Shards travel over the host channel. `merge` and `compute` then need no device collective.
    """

    def whole(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or len(leaf.sharding.device_set) == 1:
            return leaf
        return jnp.asarray(fetch(leaf, peers, "a metric's state"))

    with jax.transfer_guard("allow"):
        return jax.tree.map(whole, tree)


def pack(value: Any, like: Any) -> list:
    """A state's values as plain data. Its classes come from `like`, so nothing is pickled.

    `like` is any state of the same metrics that has been through a merge. Raises TypeError for an
    object that isn't plain data and differs from its counterpart there.
    """
    if isinstance(value, jax.Array):
        return ["device", np.asarray(value)]
    if value is None or isinstance(value, np.ndarray | np.generic | int | float | str | bytes):
        return ["plain", value]
    if (children := _children(value)) is not None and type(value) is type(like):
        return ["branch", {key: pack(child, _child(like, key)) for key, child in children.items()}]
    if type(value) is type(like) and value == like:
        return ["same", None]
    raise TypeError(f"a {type(value).__name__} isn't made of arrays, numbers or text")


def unpack(packed: list, like: Any) -> Any:
    kind, content = packed
    if kind != "branch":
        return {"device": jnp.asarray, "plain": lambda v: v, "same": lambda _: like}[kind](content)
    children = {key: unpack(child, _child(like, key)) for key, child in content.items()}
    if dataclasses.is_dataclass(like):
        return dataclasses.replace(like, **children)  # type: ignore[type-var]
    if isinstance(like, dict):
        emptied = like.copy()  # keeps what a defaultdict or a Counter is
        emptied.clear()
        emptied.update(children)
        return emptied
    if isinstance(like, Mapping):
        return type(like)(children)  # type: ignore[call-arg]
    if isinstance(like, list | tuple):
        return getattr(like, "_make", type(like))(children.values())  # _make: a named tuple
    return jax.tree.structure(like).unflatten(children.values())


def _children(value: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [f.name for f in dataclasses.fields(value) if f.init and f.name != "parent"]
        return {name: getattr(value, name) for name in names}
    if (children := container_children(value)) is not None:
        return children
    leaves = jax.tree.leaves(value)
    return None if len(leaves) == 1 and leaves[0] is value else dict(enumerate(leaves))


def _child(like: Any, key: Any) -> Any:
    """Collections grow as states merge, and a new entry is then like the first."""
    children = _children(like) or {}
    return children[key] if key in children else next(iter(children.values()), None)
