"""Uploading everything but checkpoints, and fetching what eval.py needs of that."""

import json
import shutil
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.base.files import check_guards, to_json, write_atomically
from trainkeel.remote.location import Location
from trainkeel.run import manifest
from trainkeel.run.folder import read_result
from trainkeel.run.home import mark_home

EXPORTS = ("best.safetensors", "model.safetensors")
FILES = ("data.json", "config.yaml", "metrics.jsonl")
FOLDERS = ("evals", "attempts", "exports")


def fetch_records(url: str, folder: Path) -> None:
    """Gets what eval.py needs before it can choose a checkpoint. `folder` is empty, or a cache."""
    remote = Location(url)
    with remote.reaching():
        if not remote.result():
            raise UsageError(f"{url} holds no run. Check run.remote.")
        _refresh(remote, folder)


def _refresh(remote: Location, copy: Path) -> None:
    """Updates eval.py's copy of a run. The URL may since have been given to another run."""
    earlier = read_result(copy)
    if earlier and earlier.get("id") != remote.result().get("id"):
        shutil.rmtree(copy)
    for path in list(copy.glob(f"checkpoints/*/{manifest.NAME}")):
        if path.read_bytes() != remote.read(path.relative_to(copy).as_posix()):
            shutil.rmtree(path.parent)
    # A run with checkpointer=none is evaluated from its exports.
    exports = () if remote.steps() else filter(remote.exists, EXPORTS)
    for name in ("result.json", "config.yaml", "data.json", *exports):
        remote.download(name, copy / name)
    mark_home(copy)


class Pusher:
    """Uploads this rank's records that have changed."""

    def __init__(self, remote: Location, folder: Path, rank: int) -> None:
        self._remote, self._folder, self._rank = remote, folder, rank
        self._log = f"logs/rank{rank}.log"
        self._sent: dict[str, Any] = {}
        self.checkpoint: int | None = None  # the newest that the remote has

    def fetch_log(self) -> None:
        """So that this attempt adds to it. Each side may have lines that the other lacks."""
        path = self._folder / self._log
        ours, theirs = path.read_bytes() if path.exists() else b"", self._remote.read(self._log)
        if theirs and not ours.startswith(theirs):
            pairs = zip(ours.splitlines(True), theirs.splitlines(True), strict=False)
            shared = sum(len(line) for line, _ in takewhile(lambda p: p[0] == p[1], pairs))
            write_atomically(path, theirs + ours[shared:])

    def push(self, **result_fields: Any) -> None:
        with suppress(FileNotFoundError):  # a repeated evaluation's folder may go meanwhile
            return self._push(**result_fields)
        return self._push(**result_fields)

    def _push(self, **result_fields: Any) -> None:
        check_guards(self._folder)
        if self._rank == 0 and not self._sent:
            self._push_result()  # first of all, since it marks the place as this run's
        paths = [self._folder / self._log]
        if self._rank == 0:
            self._retire_exports()
            paths += (self._folder / "attempts").glob("[!.]*")  # they say whose the rest is
            paths += [self._folder / name for name in FILES]
            paths += self._folder.glob("[!.]*.safetensors")
            paths += (self._folder / "evals").rglob("[!.]*")
            paths += (self._folder / "exports").rglob("[!.]*")
        stamps = {p: ((s := p.stat()).st_size, s.st_mtime_ns) for p in paths if p.is_file()}
        changed = [p for p, stamp in stamps.items() if self._sent.get(str(p)) != stamp]
        # An evaluation's progress points into its predictions: it is read first and sent last.
        pointers = {p: p.read_bytes() for p in changed if p.name == "progress.msgpack"}
        for path in sorted(changed, key=lambda p: p in pointers):
            grows = path.suffix in (".jsonl", ".log")
            content = pointers.get(path) or (path.read_bytes() if grows else path)
            self._remote.upload(path.relative_to(self._folder).as_posix(), content)
            self._sent[str(path)] = stamps[path]
        if self._rank == 0:
            self._push_result(**result_fields)

    def _retire_exports(self) -> None:
        for stale in self._folder.glob("*.safetensors.stale"):
            if not stale.with_suffix("").exists() and str(stale) not in self._sent:
                if self._remote.exists(stale.stem):
                    self._remote.rename(stale.stem, stale.name)
                self._sent[str(stale)] = True

    def _push_result(self, **fields: Any) -> None:
        result = json.loads((self._folder / "result.json").read_bytes())
        result |= {"checkpoint": self.checkpoint, **fields}
        if result != self._sent.get("result"):
            self._remote.upload("result.json", (to_json(result, indent=2) + "\n").encode())
            self._sent["result"] = result
