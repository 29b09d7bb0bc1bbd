"""Finding the user's files."""

import os
from collections.abc import Iterator
from pathlib import Path

from trainkeel.base.errors import UsageError

_LEFT_BY_SYSTEMS = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "icon\r"}


def existing(key: str, path: str) -> Path:
    found = Path(path).expanduser()
    if not found.exists():
        hint = "" if found.is_absolute() else " A relative path starts from the current folder."
        raise UsageError(f"{key}: there is no {found.absolute()}.{hint}")
    return found


def entries(folder: Path) -> list[Path]:
    """In an order that is the same on every machine, without hidden files and systems' own."""
    if not folder.is_dir():
        raise UsageError(f"{folder} must be a folder.")
    names = (name for name in sorted(os.listdir(folder)) if not name.startswith("."))
    return [folder / name for name in names if name.lower() not in _LEFT_BY_SYSTEMS]


def files_under(folder: Path) -> Iterator[Path]:
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif not (path.is_symlink() and folder.resolve().is_relative_to(path.resolve())):  # a loop
            yield from files_under(path)
