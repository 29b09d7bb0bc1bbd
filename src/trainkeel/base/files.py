"""Atomic writes, checksums and locks. A write that is cut short leaves the old file in place."""

import errno
import fcntl
import json
import logging
import math
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from trainkeel.base.errors import UsageError
from trainkeel.base.secrecy import scrub
from trainkeel.base.tree import KeyPath, map_leaves
from trainkeel.base.undo import after_job

log = logging.getLogger(__name__)

_guards: dict[Path, Callable[[], None]] = {}


def guard(folder: Path, check: Callable[[], None]) -> None:
    """From now on, this process writes under `folder` only as long as `check` doesn't raise."""
    _guards[folder] = check
    after_job(_guards.pop, folder, None)


def check_guards(path: Path) -> None:
    """Atomic writes call this themselves."""
    for folder, check in _guards.items():
        if path.is_relative_to(folder):
            check()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file to write, which then takes the place of `path`."""
    check_guards(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield draft
        check_guards(path)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (to_json(value, indent=2) + "\n").encode())


def check_output(path: Path, option: str, holds: str) -> None:
    """A command's JSON file replaces only an earlier one, which has `step` and then `holds`."""
    if path.is_dir():
        raise UsageError(f"{option}{path} is a folder. Name a file.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"{option}{path} can't be written. Name a file in a writable folder.")
    if path.is_file():
        with path.open("rb") as file:
            start = b"".join(file.read(64).split())
        if start and not re.match(rb'{"step":\d+,"%s"' % holds.encode(), start):
            raise UsageError(
                f"{option}{path} holds something other than a result. Name a new file."
            )


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: arrays become lists, NaN and infinity become null, and secrets references."""
    text = json.dumps(map_leaves(_for_json, value, plain=True), indent=indent, allow_nan=False)
    return scrub(text, "record")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(2**19))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def try_lock(path: Path) -> IO[str] | None:
    """Returns a file that holds the lock until it is closed, or None if another process has it.

    If the file system has no locks, it warns and returns the file unlocked.
    """
    file = path.open("a+")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            return None
        log.warning(f"{path.parent} can't be locked ({error}): keep a second job out yourself.")
    return file


def is_locked(path: Path) -> bool | None:
    """Whether another process has it, or None if unknown. Taking the lock could turn a job away."""
    try:
        file = path.open("rb")
    except OSError:
        return None
    with file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return True if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return False


def _for_json(_: KeyPath, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        finite = value.dtype.kind in "biuf" and np.isfinite(value).all()  # no need to walk it
        return value.tolist() if finite else map_leaves(_for_json, value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
