"""Which parts of a model `train.remat` recomputes, by one rule for all frameworks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.base.tree import KeyPath


def find_blocks(
    layers: Mapping[KeyPath, Any], in_lists: Iterable[KeyPath], library: str, warn: Callable
) -> list[Any]:
    """Returns the members of the outermost lists, or else the parts that hold several layers.

    `layers` are the model's callable parts that have weights, and `in_lists` the paths of those
    that a list holds. A single layer of `library` keeps little but its input anyway.
    """
    fix = "Group the model's layers into blocks, in a list of modules"
    if not layers:
        raise UsageError(f"train.remat finds no blocks. {fix}, or set train.remat=false.")
    holders = {path[:length] for path in layers for length in range(len(path))}
    listed = [p for p in in_lists if p in holders or not layers[p].__module__.startswith(library)]
    # The backbone of Sequential(backbone, head) is the whole model, and no block.
    if len(blocks := _outermost(listed)) == 1 and len(listed) > 1:
        blocks = _outermost([path for path in listed if path not in blocks])
    blocks = blocks or _outermost([path for path in layers if path in holders])
    if not blocks:
        warn(f"train.remat saves little: each block is a single layer. {fix}.")
    return [layers[path] for path in blocks or layers]


def _outermost(paths: list[KeyPath]) -> list[KeyPath]:
    known = set(paths)
    return [path for path in paths if not any(path[:n] in known for n in range(len(path)))]
