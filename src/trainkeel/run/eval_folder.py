"""evals/<name>/<step>-<key>/: one evaluation's progress, predictions and result."""

import errno
import filecmp
import logging
import shutil
from itertools import count
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import numpy as np

from trainkeel.base import wire
from trainkeel.base.errors import RunError
from trainkeel.base.files import check_guards, sync, to_json, try_lock, write_atomically

log = logging.getLogger(__name__)

FORMAT = 1
RESULTS = ("result.json", "predictions.jsonl")


class EvalFolder:
    """With no root, as on ranks other than 0, it reads and writes no files."""

    def __init__(self, root: Path | None, name: str, step: int, key: str) -> None:
        self.step, self.key = step, key
        self.path: Path | None = None
        self._lock: IO[str] | None = None
        self._rows = self._bytes = 0  # written to predictions.jsonl so far
        self._saved_rows = 0, 0
        self._earlier: list[Path] = []
        # An evaluation that is made again, or by two jobs at once, takes a numbered folder.
        for number in count(1) if root else ():
            assert root
            suffix = f"-{number}" if number > 1 else ""
            self.path = root / quote(name, safe="") / f"{step}-{key[:12]}{suffix}"
            if _is_complete(self.path):
                self._earlier.append(self.path)
                continue
            check_guards(self.path)
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock = try_lock(self.path / ".lock")
            except OSError as error:
                if not isinstance(error, PermissionError) and error.errno != errno.EROFS:
                    raise
                log.warning(f"{root} is read-only, so this evaluation isn't kept.")
                self.path = None
            if self._lock or not self.path:
                break

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def load(self) -> dict[str, Any] | None:
        if not self.path or not (file := self.path / "progress.msgpack").exists():
            return None
        saved = wire.unseal(file.read_bytes())
        if saved and (saved["format"], saved["key"]) != (FORMAT, self.key):
            return None
        predictions = self.path / "predictions.jsonl"
        size = predictions.stat().st_size if predictions.exists() else 0
        if not saved or saved["bytes"] > size:
            log.warning(f"The progress in {self.path} is damaged, so the evaluation starts again.")
            file.replace(file.with_suffix(".damaged"))
            return None
        self._saved_rows = saved["rows"], saved["bytes"]
        return saved["tally"]

    def keep_predictions(self) -> None:
        """Keeps the rows so far, for a pass that continues from what `load` returned."""
        self._rows, self._bytes = self._saved_rows

    def save(self, progress: dict[str, Any] | None) -> None:
        if self.path:
            check_guards(self.path)
            if self._bytes:
                sync(self.path / "predictions.jsonl")
            where = {"format": FORMAT, "key": self.key, "rows": self._rows, "bytes": self._bytes}
            write_atomically(self.path / "progress.msgpack", wire.seal(where | {"tally": progress}))

    def append_predictions(self, columns: dict[str, np.ndarray]) -> None:
        if not (self.path and columns):
            return
        if len({len(column) for column in columns.values()}) > 1:
            raise RunError(f"the Predictions {list(columns)} differ in their number of rows")
        check_guards(self.path)
        with (self.path / "predictions.jsonl").open("ab") as file:
            file.truncate(self._bytes)  # drops rows written after the last save
            for values in zip(*columns.values(), strict=True):
                row = {"index": self._rows, **dict(zip(columns, values, strict=True))}
                self._bytes += file.write((to_json(row) + "\n").encode())
                self._rows += 1

    def write_result(self, metrics: dict[str, Any]) -> None:
        if self.path:
            content = to_json({"step": self.step, "metrics": metrics}) + "\n"
            write_atomically(self.path / "result.json", content.encode())

    def complete(self) -> None:
        """Drops the progress, or the whole folder if an earlier one has the very same results."""
        if not self.path:
            return
        names = [name for name in RESULTS if (self.path / name).exists()]
        same = (filecmp.cmpfiles(self.path, p, names, shallow=False)[0] for p in self._earlier)
        if names in same:
            self.close()
            shutil.rmtree(self.path, ignore_errors=True)
        elif (self.path / "progress.msgpack").exists():
            self.save(None)  # emptied, since a remote copy wouldn't follow its removal


def _is_complete(path: Path) -> bool:
    if not (path / "result.json").exists():
        return False
    progress = path / "progress.msgpack"
    saved = wire.unseal(progress.read_bytes()) if progress.exists() else None
    return not (saved and saved["tally"])
