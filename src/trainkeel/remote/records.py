"""Downloading and uploading all of a run but its checkpoints."""

import fnmatch
import json
import logging
import math
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.base.files import check_guards, to_json, write_atomically
from trainkeel.remote.location import Location
from trainkeel.run import exports, frozen, manifest
from trainkeel.run.attempts import parse_attempt, read_attempts
from trainkeel.run.folder import SETUP, RunFolder, mark_home, read_result

log = logging.getLogger(__name__)


EXPORTS = ("best.safetensors", "model.safetensors")
FILES = ("data.json", "config.yaml", "metrics.jsonl")
FOLDERS = ("evals", "attempts", "exports")


@dataclass(frozen=True)
class History:
    """How a folder and its remote stand to each other, judged by the attempts that each has seen.

    An attempt is known by its number and its starting time. Past the last one that both have, each
    side may have gone its own way.
    """

    only_here: list[dict[str, Any]]  # attempts
    only_there: list[dict[str, Any]]

    @classmethod
    def of(cls, remote: Location, folder: Path) -> "History":
        ours, only_there, shared = read_attempts(folder), [], 0
        stems = (name.removesuffix(".json") for name in remote.names("attempts"))
        for number in sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True):
            theirs = parse_attempt(remote.read(f"attempts/{number}.json") or b"")
            if number in ours and ours[number].get("started") == theirs.get("started"):
                shared = number
                break
            only_there.append(theirs)
        return cls([record for number, record in ours.items() if number > shared], only_there)

    @property
    def shared_until(self) -> float:
        """The last step that is surely the same on both sides."""
        starts = [attempt.get("from_step") for attempt in (*self.only_here, *self.only_there)]
        return min((step for step in starts if step is not None), default=math.inf)

    def remote_has_more(self, remote: Location, local: dict[str, Any]) -> bool:
        """Whether it holds work that the folder, whose result.json is `local`, doesn't build on."""
        if self.only_there:
            return True
        if self.shared_until < math.inf:
            return max(remote.steps(), default=0) > self.shared_until
        # The folder may be a backup, or have been fetched, from the middle of the last attempt.
        reached = max(local.get("step", 0), local.get("checkpoint") or 0)
        return remote.result().get("step", 0) > reached

    def own_checkpoints(self, remote: Location, folder: Path) -> list[Path]:
        """Those that only the folder has, from after the two sides parted."""
        return [
            file.parent
            for file in folder.glob(f"checkpoints/*/{manifest.NAME}")
            if file.parent.name.isdecimal()
            and int(file.parent.name) > self.shared_until
            and file.read_bytes() != remote.read(file.relative_to(folder).as_posix())
        ]


def check_same_run(remote: Location, folder: Path) -> None:
    ours, theirs = read_result(folder), remote.result()
    if ours and theirs and ours.get("id") != theirs.get("id"):
        raise UsageError(
            f"{remote.url} and {folder} hold different runs. Use an empty run.dir for the remote "
            "one, or another run.remote for the local one."
        )


def check_not_moved_on(remote: Location, folder: Path) -> None:
    """For eval.py, which mustn't put another machine's checkpoints among the folder's own."""
    check_same_run(remote, folder)
    if read_attempts(folder) and History.of(remote, folder).only_there:
        raise UsageError(
            f"The run has gone on at {remote.url} since it was in {folder}. To evaluate that, "
            "give run.remote and no run.dir."
        )


def pull(remote: Location, run: RunFolder) -> None:
    """Brings the folder up to date. What only the folder has is set aside."""
    folder, local = run.path, run.result
    if not remote.result():
        for name in ("result.json", *FILES, *EXPORTS, *FOLDERS, "checkpoints"):
            if remote.read(name) if "." in name else remote.files(name):
                raise UsageError(f"{remote.url} holds a {name} of no run. Choose another remote.")
        return
    check_same_run(remote, folder)
    if run.original and run.original.is_there:
        raise UsageError(
            f"{folder} is a copy of {run.original.path}, whose remote is {remote.url}. Give the "
            "copy another run.remote. To continue the remote's run, use an empty run.dir."
        )
    run.original = None  # it stands to the remote as a fetched folder does
    history = History.of(remote, folder)
    if not local:
        _put_in_place(_download(remote, folder), folder)
    elif history.remote_has_more(remote, local):
        _follow(remote, folder, local, history)
    for name in (name for name in SETUP if not (folder / name).exists() and remote.exists(name)):
        remote.download(name, folder / name)


def _follow(remote: Location, folder: Path, local: dict[str, Any], history: History) -> None:
    own = history.own_checkpoints(remote, folder)
    finished = local["status"] == "finished" and local["step"] > history.shared_until
    ours = max((int(path.name) for path in own), default=local["step"] if finished else 0)
    theirs = max(remote.steps(), default=0)
    if history.only_here and ours > theirs:
        raise UsageError(
            f"{folder} and {remote.url} went separate ways at step {history.shared_until}, to "
            f"steps {ours} and {theirs}. To continue this folder, give it another run.remote. To "
            "continue the remote's run, use an empty run.dir."
        )
    fetched = _download(remote, folder)
    if own or finished or history.only_here:
        shelf = _set_aside(folder, own)
        log.warning(
            f"The run has gone on at {remote.url}, and continues from step {theirs} there. What "
            f"only this folder had was moved to {shelf}, which is a run folder of its own."
        )
    _put_in_place(fetched, folder)


def _download(remote: Location, folder: Path) -> Path:
    """Into a folder of its own, so that a download that is cut short changes nothing."""
    log.info(f"Fetching the run from {remote.url}.")
    fetched = folder / ".fetched"
    shutil.rmtree(fetched, ignore_errors=True)
    weights = fnmatch.filter(remote.names(""), "[!.]*.safetensors")
    below = [name for top in FOLDERS for name in remote.files(top) if not name.endswith(".tmp")]
    for name in ("result.json", *filter(remote.exists, FILES), *weights, *below):
        remote.download(name, fetched / name)
    return fetched


def _put_in_place(fetched: Path, folder: Path) -> None:
    """result.json marks the folder as a run's, and the attempts mark it as up to date."""
    mark_home(folder)
    names = [path.relative_to(fetched) for path in fetched.rglob("*") if path.is_file()]
    for name in sorted(names, key=lambda n: (n.parts[0] == "attempts", n != Path("result.json"))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (fetched / name).replace(folder / name)
    shutil.rmtree(fetched)


def _set_aside(folder: Path, checkpoints: list[Path]) -> Path:
    shelves = (folder / "set_aside" / f"diverged-{number}" for number in count(1))
    shelf = next(path for path in shelves if not path.exists())
    (shelf / "checkpoints").mkdir(parents=True)
    for path in (folder / name for name in ("result.json", *FILES)):
        if path.exists():
            shutil.copy(path, shelf)
    records = [file.read_bytes() for path in checkpoints for file in path.glob(frozen.NAME)]
    steps = {step for record in records for step in frozen.parse(0, record).holders}
    holders = {folder / f"checkpoints/{step}" for step in steps}
    for path in filter(Path.exists, holders - set(checkpoints)):  # both sides need its arrays
        shutil.copytree(path, shelf / path.relative_to(folder))
    for path in (*checkpoints, *folder.glob("*.safetensors"), *(folder / name for name in FOLDERS)):
        if path.exists():
            path.rename(shelf / path.relative_to(folder))
    return shelf


def fetch_records(url: str, copy: Path) -> None:
    """Gets what eval.py needs before it can choose weights. `copy` is empty, or a cache."""
    with (remote := Location(url)).reaching():
        if not (result := remote.result()):
            raise UsageError(f"{url} holds no run. Check run.remote.")
        if read_result(copy).get("id", result.get("id")) != result.get("id"):
            shutil.rmtree(copy)  # the URL has since been given to another run
        for path in list(copy.glob(f"checkpoints/*/{manifest.NAME}")):
            if path.read_bytes() != remote.read(path.relative_to(copy).as_posix()):
                shutil.rmtree(path.parent)
        recorded = result.get("exports", {})  # these are downloaded when they are asked for
        for path in copy.glob("*.safetensors"):
            if not exports.is_as_recorded(copy, path.stem, recorded):
                path.unlink()
        unrecorded = () if recorded or remote.steps() else filter(remote.exists, EXPORTS)
        for name in ("result.json", *SETUP, *unrecorded):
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
