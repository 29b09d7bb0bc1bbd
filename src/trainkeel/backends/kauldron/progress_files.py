"""An evaluation's progress on any file system that Kauldron takes, with no rename."""

import logging
from typing import Any

import xxhash
from etils import epath

from trainkeel.base import wire

log = logging.getLogger(__name__)

FORMAT = 1


class ProgressFiles:
    """Two sealed files, written in turn, so that a kill in one write leaves the one before."""

    def __init__(self, folder: epath.Path, key: str) -> None:
        self._folder, self._key, self._saves = folder, key, 0

    def load(self) -> dict[str, Any] | None:
        whole = []
        for path in filter(lambda path: path.exists(), map(self._path, range(2))):
            content = path.read_bytes()
            if content[:16] == xxhash.xxh3_128_digest(content[16:]):
                whole.append(wire.decode(content[16:]))
            else:
                log.warning(f"{path} is damaged, so the batches that it covered are redone.")
        whole = [saved for saved in whole if (saved["format"], saved["key"]) == (FORMAT, self._key)]
        if not whole:
            return None
        newest = max(whole, key=lambda saved: saved["number"])
        self._saves = newest["number"] + 1
        return newest["progress"]

    def save(self, progress: dict[str, Any]) -> None:
        where = {"format": FORMAT, "key": self._key, "number": self._saves}
        content = wire.encode(where | {"progress": progress})
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(self._saves).write_bytes(xxhash.xxh3_128_digest(content) + content)
        except PermissionError:
            if not self._saves:
                log.warning(f"{self._folder} is read-only, so this evaluation isn't kept.")
        self._saves += 1

    def _path(self, number: int) -> epath.Path:
        return self._folder / f"progress-{number % 2}.msgpack"
