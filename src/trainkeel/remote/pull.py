"""Bringing a run folder up to date from its remote. What only the folder has is set aside."""

import logging
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.remote.history import History, check_same_run
from trainkeel.remote.location import Location
from trainkeel.remote.records import EXPORTS, FILES, FOLDERS
from trainkeel.run import frozen
from trainkeel.run.folder import SETUP, RunFolder
from trainkeel.run.home import mark_home

log = logging.getLogger(__name__)


def pull(remote: Location, run: RunFolder) -> None:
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
    exports = [name for name in remote.names("") if name.endswith(".safetensors")]
    below = [name for top in FOLDERS for name in remote.files(top) if not name.endswith(".tmp")]
    for name in ("result.json", *filter(remote.exists, FILES), *exports, *below):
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
    holders = {folder / f"checkpoints/{frozen.parse(0, record).checkpoint}" for record in records}
    for path in filter(Path.exists, holders - set(checkpoints)):  # both sides need its arrays
        shutil.copytree(path, shelf / path.relative_to(folder))
    for path in (*checkpoints, *folder.glob("*.safetensors"), *(folder / name for name in FOLDERS)):
        if path.exists():
            path.rename(shelf / path.relative_to(folder))
    return shelf
