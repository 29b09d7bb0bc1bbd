"""Relative paths in a config are made absolute, so that they mean the same from any folder.

`run.paths_from` records the folder that they started from, for when they are given again.
"""

import glob
import os
import re
from collections.abc import Callable
from typing import Any

from trainkeel.base.tree import KeyPath, leaves, map_leaves

START = "run.paths_from"

_WRITTEN = ("run.remote", "backend.compile_cache", "input", "output")  # found or not
# These are paths only where they name something that exists: "gpt2" or "imdb" may be on a hub.
_READ = re.compile(
    r"run\.(init|branch)_from|backend\.config|"
    r"data\.tokenizer|model\.name|(data|model|task).*[._]path"
)


def make_absolute(
    config: dict[str, Any], starts: Callable[[str, str], list[str]]
) -> tuple[dict[str, Any], set[str]]:
    """`starts(key, path)` gives the folders to try, in order. Also returns those that served."""
    used = set()

    def absolute(path: KeyPath, value: Any) -> Any:
        key = _key(path)
        if not _is_relative(key, value):
            return value
        for start in starts(key, value):
            if _is_found(key, start, value):
                used.add(start)
                return joined(start, value)
        return value

    return map_leaves(absolute, config), used


def from_here(config: dict[str, Any]) -> dict[str, Any]:
    return make_absolute(config, lambda *_: [os.getcwd()])[0]


def anchor_for_training(config: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A path that a run was started with is sought first where it was then."""
    here, given = os.getcwd(), config["run"].get("paths_from")
    before = given or saved.get("run", {}).get("paths_from")
    before = os.path.abspath(os.path.expanduser(before)) if before else None
    known = [(_key(path), value) for path, value in leaves(saved)]

    def starts(key: str, value: str) -> list[str]:
        if not before:
            return [here]
        return [before, here] if given or (key, joined(before, value)) in known else [here, before]

    config, used = make_absolute(config, starts)
    if start := (here if used == {here} else before):
        config["run"]["paths_from"] = start
    return config


def after_a_move(saved: dict[str, Any]) -> dict[str, Any]:
    """A run's config, with each path that has gone sought from the current folder instead."""
    before = saved["run"].get("paths_from")

    def follow(path: KeyPath, value: Any) -> Any:
        key = _key(path)
        typed = _relative(key, value, before)
        if not (before and _is_relative(key, typed)) or _is_found(key, before, typed):
            return value
        return joined(os.getcwd(), typed) if _is_found(key, os.getcwd(), typed) else value

    return map_leaves(follow, saved)


def same_as_typed(key: str, old: Any, new: Any, before: str | None, after: str | None) -> bool:
    """Whether both are the same relative to their own base folders, since a project may move."""
    was, now = dict(leaves(old)), dict(leaves(new))
    return was.keys() == now.keys() and all(
        was[item] == now[item]
        or _relative(key, was[item], before or after) == _relative(key, now[item], after or before)
        for item in was
    )


def joined(start: str, path: str) -> str:
    scheme = "file://" if path.startswith("file://") else ""
    whole = os.path.normpath(os.path.join(start, path.removeprefix(scheme)))
    return scheme + whole + ("/" if path.endswith("/") else "")


def _relative(key: str, value: Any, start: str | None) -> Any:
    if start and _is_path(key) and isinstance(value, str) and not re.search(r"^~|://", value):
        return os.path.relpath(joined(start, value), start)
    return value


def _is_path(key: str) -> bool:
    return key in _WRITTEN or _READ.fullmatch(key) is not None


def _is_relative(key: str, value: Any) -> bool:
    if not (isinstance(value, str) and _is_path(key)):
        return False
    local = value.removeprefix("file://")
    return bool(local) and not re.search(r"^[/~]|://|::|\$\{", local)


def _is_found(key: str, start: str, value: str) -> bool:
    if key in _WRITTEN:
        return os.path.isdir(start)
    if key == "backend.config":
        value = re.sub(r"\.py:.*", ".py", value)
    elif key == "model.name":
        value = f"{value}/*config.json"  # as save_pretrained writes it, for a model or an adapter
    return os.path.exists(joined(start, value)) or any(glob.iglob(value, root_dir=start))


def _key(path: KeyPath) -> str:
    """The items of a list have its key."""
    return ".".join(part for part in path if isinstance(part, str))
