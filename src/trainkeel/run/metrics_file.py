"""metrics.jsonl: appended to in step order, and cut back when a run continues.

A checkpoint has the size and the checksum that the file had. A hidden second copy repairs any
damage that these show.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from trainkeel.base.files import check_guards, sync, to_json, write_atomically

log = logging.getLogger(__name__)


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path, self._copy = path, path.with_name(f".{path.name}.copy")
        self._digest, self._size = xxhash.xxh3_128(), 0  # of what has been written
        self._logged: set[tuple[int, str]] = set()  # at the step that this attempt started from

    def append(self, step: int, scalars: Mapping[str, Any]) -> None:
        """A value that an earlier attempt logged at this step stays as it is."""
        new = {key: value for key, value in scalars.items() if (step, key) not in self._logged}
        if not new:
            return
        row = (to_json({"step": step, **new}) + "\n").encode()
        check_guards(self.path)
        for path in (self.path, self._copy):
            with path.open("ab") as file:
                file.write(row)
        self._digest.update(row)
        self._size += len(row)

    def sync(self) -> tuple[int, str]:
        """Makes the rows so far durable, and returns their size and checksum."""
        if self.path.exists():
            sync(self.path)
        return self._size, self._digest.hexdigest()

    def rewind(self, step: int, size: int, checksum: str | None) -> None:
        """Drops the rows of later steps. `size` and `checksum` are from that step's checkpoint."""
        content, copy = _read(self.path), _read(self._copy)
        if _matches(content, size, checksum):
            earlier, later = content[:size], content[size:]
        else:
            if content:
                write_atomically(self.path.with_suffix(".jsonl.damaged"), content)
            if _matches(copy, size, checksum):
                earlier, later = copy[:size], copy[size:]
                outcome = "It was put back from its second copy."
            else:
                rows = [row for row in content.splitlines(True) if _step_of(row) < step]
                earlier, later = b"".join(rows), content
                outcome = "Its readable rows are kept, and the curves may have a gap or an error."
            log.warning(
                f"{self.path} was edited, cut or deleted since checkpoint {step}. {outcome}"
            )
        # A step is evaluated after its checkpoint. At step 0, the run starts again.
        own = [row for row in later.splitlines(True) if step and _step_of(row) == step]
        self._logged = {(step, key) for row in own for key in json.loads(row)}
        kept = earlier + b"".join(own)
        for path, found in ((self.path, content), (self._copy, copy)):
            if found != kept:
                write_atomically(path, kept)
        self._digest, self._size = xxhash.xxh3_128(kept), len(kept)


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _matches(content: bytes, size: int, checksum: str | None) -> bool:
    """A checkpoint without a checksum shows only a change of length."""
    saved = content[:size]
    whole = len(saved) == size and saved[-1:] in (b"", b"\n")
    return whole and checksum in (None, xxhash.xxh3_128_hexdigest(saved))


def _step_of(row: bytes) -> float:
    """Returns NaN, which compares with no step, for a row that isn't whole."""
    try:
        return int(json.loads(row)["step"]) if row.endswith(b"\n") else float("nan")
    except (ValueError, KeyError, TypeError):
        return float("nan")
