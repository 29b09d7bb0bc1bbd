"""Telling whether data has changed, without reading it at every start."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeel.base import wire
from trainkeel.base.files import checksum, write_atomically
from trainkeel.data.cache import cache_dir


def fingerprint_files(paths: Iterable[Path]) -> str:
    """A hash of the files' contents in order, redone only when a size or a time changes."""
    paths = [path.absolute() for path in paths]
    stamp = wire.digest([[(s := path.stat()).st_size, s.st_mtime_ns] for path in paths])
    memo = cache_dir() / "fingerprints" / wire.digest([os.fsencode(path) for path in paths])
    with suppress(OSError, ValueError, KeyError):
        return json.loads(memo.read_text())[stamp]
    result = wire.digest([checksum(path) for path in paths])
    with suppress(OSError):  # a read-only home costs only time
        write_atomically(memo, json.dumps({stamp: result}).encode())
    return result


def identify(source: Any) -> dict[str, Any]:
    fingerprint = str(source.fingerprint()) if hasattr(source, "fingerprint") else None
    return {"examples": len(source), "fingerprint": fingerprint}
