"""Telling whether data has changed, without reading it at every start."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainkeel.base import wire
from trainkeel.base.files import checksum
from trainkeel.data.cache import cache_dir, remembered

MOST_FILES_NAMED = 2000  # of more, only their folders are remembered

_fingerprinted: dict[str, str] = {}  # each file or folder so far, with a short checksum


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Returns a hash of the files' contents in order. A file is read again only if it changed."""
    paths = [path.absolute() for path in paths]
    checksums = remembered(checksum, paths)
    _fingerprinted.update(_by_name(paths, checksums))
    return wire.digest(checksums)


def fingerprinted_files() -> tuple[Path, dict[str, str]]:
    """Returns the folder that holds all data files read so far, and their checksums by name."""
    tokens = str(cache_dir().absolute() / "tokens")  # made from files that are listed themselves
    files = {k: v for k, v in _fingerprinted.items() if not k.startswith(tokens)}
    root = os.path.commonpath([os.path.dirname(name) for name in files] or [os.sep])
    return Path(root), {os.path.relpath(name, root): files[name] for name in sorted(files)}


def _by_name(paths: list[Path], checksums: list[str]) -> dict[str, str]:
    names = [str(path) for path in paths]
    while len(set(names)) > MOST_FILES_NAMED:
        names = [os.path.dirname(name) for name in names]
    groups = defaultdict(list)
    for name, found in zip(names, checksums, strict=True):
        groups[name].append(found)
    return {name: wire.digest(found)[:12] for name, found in groups.items()}


def identify(source: Any) -> dict[str, Any]:
    fingerprint = str(source.fingerprint()) if hasattr(source, "fingerprint") else None
    return {"examples": len(source), "fingerprint": fingerprint}
