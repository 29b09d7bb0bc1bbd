"""Keeping a run and its remote copy in step, from the first download to the last upload."""

import fnmatch
import logging
import math
import secrets
import shutil
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from trainkeel.base.errors import UsageError
from trainkeel.base.files import try_lock
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.remote.checkpoints import (
    FetchingCheckpoints,
    MirroredCheckpoints,
    ScatteredCheckpoints,
)
from trainkeel.remote.location import Location
from trainkeel.remote.uploader import FILES, FOLDERS, RecordSync, Uploader
from trainkeel.run import exports, frozen, manifest
from trainkeel.run.attempts import parse_attempt, read_attempts
from trainkeel.run.checkpoints import Checkpoints, committed_steps
from trainkeel.run.folder import (
    SETUP,
    RunFolder,
    holds_run,
    mark_home,
    read_result,
    send_heartbeats,
)

log = logging.getLogger(__name__)

EXPORTS = ("best.safetensors", "model.safetensors")


class Mirror:
    """The remote of a job that trains. All ranks make each call."""

    def __init__(
        self, url: str, timeout: float, folder: RunFolder, peers: Peers, activity: Activity
    ) -> None:
        self._folder, self._path, self._peers, self._activity = folder, folder.path, peers, activity
        self._remote, self._timeout = Location(url, folder.path), timeout
        if self._remote.is_folder(folder.path):  # uploads would replace files being appended to
            raise UsageError(f"run.remote={url} is the run folder itself. Choose another place.")
        self._uploader = Uploader(url, RecordSync(self._remote, folder.path, peers.rank), timeout)
        self._last_owner = b""
        self._steps_pulled: list[int] = []  # the checkpoints that the folder's curves reach
        self._checkpoints: MirroredCheckpoints | None = None
        self._lock: IO[str] | None = None

    def pull(self) -> dict:
        """Returns result.json as it then stands. Only a run finished on both sides is finished."""
        remote, folder = self._remote, self._folder

        def pull_records() -> dict:
            with remote.reaching():
                self._last_owner, self._steps_pulled = remote.read_owner(), remote.steps()
                _pull(remote, folder)
                folder.result, theirs = read_result(folder.path), remote.result()
            if (ours := folder.result).get("status") == "finished":
                if (theirs.get("status"), theirs.get("step")) == ("finished", ours["step"]):
                    return ours
                ours = ours | {"status": "uploading"}
            remote.check_writable()
            send_heartbeats(remote.send_heartbeat)
            return ours

        return rank_zero_call(self._peers, "reading the remote", pull_records)

    def mirrored(self, local: Checkpoints) -> Checkpoints:
        path, peers = self._path, self._peers
        owner = find_disk_owner(peers, path)
        if peers.fold("counting disks", owner, max) == 0:
            self._checkpoints = MirroredCheckpoints(local, self._remote, owner, self._uploader)
        else:
            collective_call(peers, "locking the run folder", partial(self._claim_disk, owner))
            self._checkpoints = ScatteredCheckpoints(local, self._remote, owner, self._uploader)
        if peers.rank == 0 and set(self._checkpoints.on_remote) - set(self._steps_pulled):
            self._remote.download("metrics.jsonl", path / "metrics.jsonl")  # an older job is live
        return self._checkpoints

    def fetch_log(self) -> None:
        collective_call(self._peers, "fetching the log", self._uploader.records.fetch_log)

    def start(self, best: int | None) -> None:
        """Takes the remote over for rank 0's attempt, and begins to upload."""
        known = self._last_owner, self._folder.result.get("attempt_id", "")
        self._remote.claim(*rank_zero_call(self._peers, "taking the remote", lambda: known))
        self._remote.timeout = self._timeout
        if self._peers.rank == 0:
            self._uploader.submit(self._remote.take_over)
            if self._checkpoints:
                self._uploader.submit(self._checkpoints.set_aside_latecomers)
        self._uploader.start()
        if self._checkpoints:
            self._checkpoints.upload_missing(best)

    def finish(self, status: str) -> None:
        self._activity.enter("save", math.inf)  # the uploader has its own limit
        # No collective call: rank 0's upload may be waiting for that of a rank which gives up.
        self._uploader.finish(status=status)
        self._peers.barrier("the last upload", math.inf)

    def _claim_disk(self, owner: int) -> None:
        if 0 < owner == self._peers.rank:  # rank 0 has claimed its own
            _check_same_run(self._remote, self._path)
            self._lock = try_lock(self._path / ".lock")
            if self._lock is None:
                raise UsageError(
                    f"{self._path} is in use by another job. Stop it, or choose another run.dir."
                )


def find_disk_owner(peers: Peers, folder: Path) -> int:
    """Returns one of the ranks that see the same `folder`: rank 0, if it is among them."""
    if peers.size == 1:
        return 0
    label = "finding which ranks share a disk"

    def claim(name: str) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), (folder / name).open("x") as file:
            file.write(str(peers.rank))
        return name

    # The name is new, so no node has cached that there is no such file.
    name = rank_zero_call(peers, label, lambda: claim(f".disk-{secrets.token_hex(8)}"))
    collective_call(peers, label, lambda: claim(name))
    owner = collective_call(peers, label, lambda: int((folder / name).read_text()))
    for path in folder.glob(".disk-*") if owner == peers.rank else ():
        path.unlink(missing_ok=True)  # with any that a killed job left
    return owner


def _pull(remote: Location, run: RunFolder) -> None:
    """Brings the folder up to date. What only the folder has is set aside."""
    folder = run.path
    if not remote.result():
        for name in ("result.json", *FILES, *EXPORTS, *FOLDERS, "checkpoints"):
            if remote.read(name) if "." in name else remote.files(name):
                raise UsageError(f"{remote.url} holds a {name} of no run. Choose another remote.")
        return
    _check_same_run(remote, folder)
    if run.original and holds_run(run.original, run.result["id"]):
        raise UsageError(
            f"{folder} is a copy of {run.original}, whose remote is {remote.url}. Give the "
            "copy another run.remote. To continue the remote's run, use an empty run.dir."
        )
    run.original = None  # it stands to the remote as a fetched folder does
    if run.result:
        _catch_up(remote, folder, run.result)
    else:
        _put_in_place(_download(remote, folder), folder)
    for name in (name for name in SETUP if not (folder / name).exists() and remote.exists(name)):
        remote.download(name, folder / name)


def _catch_up(remote: Location, folder: Path, local: dict[str, Any]) -> None:
    """Follows the remote, if it has work that the folder, with the result `local`, lacks."""
    only_here, only_there = _unshared_attempts(remote, folder)
    starts = [attempt.get("from_step") for attempt in (*only_here, *only_there)]
    parted = min((step for step in starts if step is not None), default=math.inf)
    theirs = max(remote.steps(), default=0)
    if parted < math.inf:
        has_more = theirs > parted
    else:  # the folder may be a backup, or have been fetched, from the middle of the last attempt
        reached = max(local.get("step", 0), local.get("checkpoint") or 0)
        has_more = remote.result().get("step", 0) > reached
    if not (only_there or has_more):
        return
    own = [step for step in committed_steps(folder) if step > parted]
    own = [step for step in own if not _is_on_remote(remote, folder, step)]
    finished = local["status"] == "finished" and local["step"] > parted
    ours = max(own, default=local["step"] if finished else 0)
    if only_here and ours > theirs:
        raise UsageError(
            f"{folder} and {remote.url} went separate ways at step {parted}, to steps {ours} and "
            f"{theirs}. To continue this folder, give it another run.remote. To continue the "
            "remote's run, use an empty run.dir."
        )
    fetched = _download(remote, folder)
    if own or finished or only_here:
        shelf = _set_aside(folder, own)
        log.warning(
            f"The run has gone on at {remote.url}, and continues from step {theirs} there. What "
            f"only this folder had was moved to {shelf}, which is a run folder of its own."
        )
    _put_in_place(fetched, folder)


def _unshared_attempts(remote: Location, folder: Path) -> tuple[list[dict], list[dict]]:
    """Returns the folder's and the remote's attempts after the last one that both have."""
    ours, only_there, shared = read_attempts(folder), [], 0
    stems = (name.removesuffix(".json") for name in remote.names("attempts"))
    for number in sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True):
        theirs = parse_attempt(remote.read(f"attempts/{number}.json") or b"")
        if number in ours and ours[number].get("started") == theirs.get("started"):
            shared = number
            break
        only_there.append(theirs)
    return [record for number, record in ours.items() if number > shared], only_there


def _is_on_remote(remote: Location, folder: Path, step: int) -> bool:
    name = f"checkpoints/{step}/{manifest.NAME}"
    return (folder / name).read_bytes() == remote.read(name)


def _check_same_run(remote: Location, folder: Path) -> None:
    ours, theirs = read_result(folder), remote.result()
    if ours and theirs and ours.get("id") != theirs.get("id"):
        raise UsageError(
            f"{remote.url} and {folder} hold different runs. Use an empty run.dir for the remote "
            "one, or another run.remote for the local one."
        )


def _download(remote: Location, folder: Path) -> Path:
    """Uses a folder of its own, so that a download that is cut short changes nothing."""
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


def _set_aside(folder: Path, steps: list[int]) -> Path:
    shelves = (folder / "set_aside" / f"diverged-{number}" for number in count(1))
    shelf = next(path for path in shelves if not path.exists())
    (shelf / "checkpoints").mkdir(parents=True)
    for path in (folder / name for name in ("result.json", *FILES)):
        if path.exists():
            shutil.copy(path, shelf)
    checkpoints = [folder / f"checkpoints/{step}" for step in steps]
    records = [file.read_bytes() for path in checkpoints for file in path.glob(frozen.NAME)]
    for step in {step for record in records for step in frozen.parse(0, record).holders} - {*steps}:
        if (folder / (name := f"checkpoints/{step}")).exists():  # both sides need its arrays
            shutil.copytree(folder / name, shelf / name)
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
        for step in committed_steps(copy):
            if not _is_on_remote(remote, copy, step):
                shutil.rmtree(copy / f"checkpoints/{step}")
        recorded = result.get("exports", {})  # these are downloaded when they are asked for
        for path in copy.glob("*.safetensors"):
            if not exports.is_as_recorded(copy, path.stem, recorded):
                path.unlink()
        unrecorded = () if recorded or remote.steps() else filter(remote.exists, EXPORTS)
        for name in ("result.json", *SETUP, *unrecorded):
            remote.download(name, copy / name)
    mark_home(copy)


def fetching(local: Checkpoints, url: str) -> Checkpoints:
    """For eval.py, which mustn't put another machine's checkpoints among the folder's own."""
    with (remote := Location(url)).reaching():
        _check_same_run(remote, local.run)
        if read_attempts(local.run) and _unshared_attempts(remote, local.run)[1]:
            raise UsageError(
                f"The run has gone on at {remote.url} since it was in {local.run}. To evaluate "
                "that, give run.remote and no run.dir."
            )
        return FetchingCheckpoints(local, remote, local.owns_local_dir)
