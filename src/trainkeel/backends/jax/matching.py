"""Which array of a checkpoint fills which of the state.

Each must be there, but for an optimizer's: those come and go as parameters are frozen.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from trainkeel.backends.jax.arrays import path_name
from trainkeel.base.errors import UsageError, listed

log = logging.getLogger(__name__)

# What optax.masked, partition and selective_transform put into the names of their state.
WRAPPERS = re.compile(r"\.inner_states\.[^.]+|\.inner_state(?=\.)")


def match_saved(
    state: Any,
    arrays: Mapping[str, Any],
    saved: Mapping[str, Any],
    key_of: Callable[[str], str],
    folder: Path,
) -> dict[str, str]:
    """For each of the state's `arrays` that is to be restored, its key in `saved`."""
    sources = {name: key_of(name) for name in arrays if key_of(name) in saved}
    entries = tuple(f"{key_of(str(entry))}." for entry in state if _of_optax(state[entry]))
    spare = {key for key in saved if key.startswith(entries)} - set(sources.values())
    moved = defaultdict(list)
    for key in spare:
        moved[WRAPPERS.sub("", key)].append(key)

    fresh, optimizers = [], _of_optax(state)
    for name, array in arrays.items():
        if name not in sources and any(f"{name}.".startswith(part) for part in optimizers):
            found = moved.pop(WRAPPERS.sub("", key_of(name)), [])
            if len(found) != 1 or name.endswith(".count"):
                fresh.append(name)
                continue
            sources[name] = found[0]
        if name not in sources or saved[sources[name]].shape != array.shape:
            raise UsageError(f"{folder} has no {name} of this shape: has the task's code changed?")

    for name in [name for name in fresh if name.endswith(".count")]:
        if source := _count_to_follow(name, arrays, sources, saved):
            sources[name] = source
            fresh.remove(name)

    dropped = sorted(spare - set(sources.values()))
    for names, fate in (
        (fresh, "isn't in the checkpoint, and starts afresh"),
        (dropped, "is dropped"),
    ):
        if names and jax.process_index() == 0:
            log.warning(f"Some of the optimizer's state {fate}: {listed(names)}.")
    return sources


def _count_to_follow(
    name: str, arrays: Mapping[str, Any], sources: Mapping[str, str], saved: Mapping[str, Any]
) -> str | None:
    """For a new group of parameters. Its schedule goes on, and Adam's count follows the moments."""

    def beside(count: str, names: Mapping[str, Any]) -> set[str]:
        return {other for other in names if other.startswith(count.removesuffix("count"))} - {count}

    own, entry = beside(name, arrays), name.split(".")[0]
    for key in [key for key in saved if key.startswith(f"{entry}.") and key.endswith(".count")]:
        theirs = beside(key, saved)
        if not (own or theirs) or any(sources.get(other) in theirs for other in own):
            return key
    return None


def _of_optax(tree: Any) -> list[str]:
    """How the names of Optax's states in `tree` begin."""

    def is_state(node: Any) -> bool:
        return type(node).__module__.startswith("optax.")

    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_state)
    return [f"{path_name(path)}." for path, node in nodes if is_state(node)]
