"""An evaluation's progress on any file system that Kauldron takes, with no rename."""

import logging
from pathlib import Path
from typing import Any

from etils import epath

from trainkeel.base import wire
from trainkeel.base.files import check_guards

log = logging.getLogger(__name__)

FORMAT = 1


class ProgressFiles:
    """Writes two checksummed files in turn, so that a kill during one write spares the other."""

    def __init__(self, folder: epath.Path, key: str) -> None:
        self._folder, self._key, self._saves = folder, key, 0

    def load(self) -> dict[str, Any] | None:
        valid = []
        for path in filter(lambda path: path.exists(), map(self._path, range(2))):
            if (saved := wire.unseal(path.read_bytes())) is None:
                log.warning(f"{path} is damaged, so the batches that it covered are redone.")
            elif (saved["format"], saved["key"]) == (FORMAT, self._key):
                valid.append(saved)
        if not valid:
            return None
        newest = max(valid, key=lambda saved: saved["number"])
        self._saves = newest["number"] + 1
        return newest["progress"]

    def save(self, progress: dict[str, Any] | None) -> None:
        """After None, there is nothing to load."""
        where = {"format": FORMAT, "key": self._key, "number": self._saves}
        check_guards(Path(self._folder))
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(self._saves).write_bytes(wire.seal(where | {"progress": progress}))
        except PermissionError:
            if not self._saves:
                log.warning(f"{self._folder} is read-only, so this evaluation isn't kept.")
        self._saves += 1

    def _path(self, number: int) -> epath.Path:
        return self._folder / f"progress-{number % 2}.msgpack"
