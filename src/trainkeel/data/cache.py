"""Files that are made once and kept: downloads and tokens."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from trainkeel.base.errors import UsageError
from trainkeel.base.files import replacing, try_lock


def cache_dir() -> Path:
    """TRAINKEEL_CACHE, or trainkeel/ in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainkeel"
    return Path(os.environ.get("TRAINKEEL_CACHE") or default)


def make_once(path: Path, write: Callable[[Path], None]) -> Path:
    """Unless `path` exists, one process calls `write` on a draft of it while the others wait."""
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        while (lock := try_lock(path.with_name(f".{path.name}.lock"))) is None:
            time.sleep(0.1)
    except OSError as error:
        raise UsageError(
            f"Can't write in {path.parent} ({error.strerror}). Set TRAINKEEL_CACHE to a folder "
            "that you can write in."
        ) from None
    with lock:
        if not path.exists():
            for stale in path.parent.glob(f".{path.name}.*.tmp"):  # of a process that was killed
                stale.unlink(missing_ok=True)
            with replacing(path) as draft:
                write(draft)
    return path
