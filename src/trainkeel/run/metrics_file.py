"""metrics.jsonl: appended to in step order, and cut back when a run continues."""

import json
import logging
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkeel.base.files import check_guards, sync, to_json

log = logging.getLogger(__name__)


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, step: int, scalars: Mapping[str, Any]) -> None:
        check_guards(self.path)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(to_json({"step": step, **scalars}) + "\n")

    def sync(self) -> None:
        if self.path.exists():
            sync(self.path)

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def rewind(self, step: int, size: int) -> None:
        """Drops what was written after the checkpoint of `step`, when the file had `size` bytes."""
        if self.size() >= size and self._ends_a_row(size, step):
            if self.size() > size:
                with self.path.open("r+b") as file:
                    file.truncate(size)
            return
        log.warning(
            f"{self.path} was edited, cut or deleted after the checkpoint of step {step}. "
            "Its readable rows before that step are kept, and the curves may have a gap."
        )
        if self.path.exists():
            rows = self.path.read_bytes().splitlines()
            self.path.replace(self.path.with_suffix(".jsonl.damaged"))
            self.path.write_bytes(b"".join(r + b"\n" for r in rows if 0 <= _step_of(r) < step))

    def _ends_a_row(self, size: int, step: int) -> bool:
        if size == 0:
            return True
        with self.path.open("rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as text:
            last = text[text.rfind(b"\n", 0, size - 1) + 1 : size]
        return last.endswith(b"\n") and 0 <= _step_of(last) <= step


def _step_of(row: bytes) -> int:
    try:
        return int(json.loads(row)["step"])
    except (ValueError, KeyError, TypeError):
        return -1
