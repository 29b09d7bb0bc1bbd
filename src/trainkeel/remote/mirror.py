"""Keeping a run and its remote copy in step, from the first download to the last upload."""

import json
import platform
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.files import check_guards, try_lock, write_atomically
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.remote.checkpoints import MirroredCheckpoints, ScatteredCheckpoints
from trainkeel.remote.location import Location
from trainkeel.remote.records import Pusher, pull
from trainkeel.remote.uploader import Uploader
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import RunFolder

PREFIX = ".disk-"


def find_disk_owner(peers: Peers, folder: Path) -> int:
    """One rank of those that see the same `folder` as this one: rank 0, if it is among them."""
    if peers.size == 1:
        return 0
    label = "finding which ranks share a disk"

    def claim(name: str) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), (folder / name).open("x") as file:
            file.write(str(peers.rank))
        return name

    # The name is new, so no node has cached that there is no such file.
    name = rank_zero_call(peers, label, lambda: claim(PREFIX + secrets.token_hex(8)))
    collective_call(peers, label, lambda: claim(name))
    owner = collective_call(peers, label, lambda: int((folder / name).read_text()))
    for path in folder.glob(f"{PREFIX}*") if owner == peers.rank else ():
        path.unlink(missing_ok=True)  # with any that a killed job left
    return owner


OWNER = "owner.json"


class Owner:
    """owner.json on the remote names the latest attempt, which alone may write there.

    An object store has no lock, so a job takes the remote over, and the one before notices.
    """

    def __init__(self, remote: Location, folder: Path) -> None:
        self._remote, self._folder = remote, folder
        self._lost_to = folder / ".superseded"
        self.before = self.ours = b""  # the file as this job found it, and as it writes it

    def look(self) -> bytes:
        """Refuses a job that, as under cluster.restarts, would take back what it has just lost."""
        found = self._remote.read(OWNER) or b""
        lost = self._lost_to.exists() and self._lost_to.read_bytes() == found
        if lost and self._remote.result().get("status") == "running":
            raise UsageError(
                f"Another job took this run over at {self._remote.url}, and may still be running: "
                f"{found.decode(errors='replace')}. If it has ended, delete {self._lost_to}."
            )
        return found

    def describe(self, attempt_id: str) -> bytes:
        where = {"host": platform.node(), "dir": str(self._folder)}
        return json.dumps(where | {"attempt_id": attempt_id}).encode()

    def take(self) -> None:
        self._remote.upload(OWNER, self.ours)
        self._remote.void_other_uploads()

    def check(self) -> None:
        """Comes before each write to the remote."""
        check_guards(self._folder)
        found = self._remote.read(OWNER)
        if found and found not in (self.before, self.ours):
            write_atomically(self._lost_to, found)
            raise RunError(
                f"another job has continued this run at {self._remote.url}, so this one uploads "
                f"nothing more, and stops. The other is {found.decode(errors='replace')}."
            )


class Mirror:
    def __init__(
        self, url: str, timeout: float, path: Path, peers: Peers, activity: Activity
    ) -> None:
        self._path, self._peers, self._activity = path, peers, activity
        self._remote, self._timeout = Location(url), timeout
        if self._remote.is_folder(path):  # uploads would replace files being appended to
            raise UsageError(f"run.remote={url} is the run folder itself. Choose another place.")
        records = Pusher(self._remote, path, self._peers.rank)
        self._uploader = Uploader(url, records, timeout)
        self._owner = Owner(self._remote, path)
        self._steps_pulled: list[int] = []  # the checkpoints that the folder's curves reach
        self._checkpoints: MirroredCheckpoints | None = None
        self._lock: IO[str] | None = None

    def pull(self, folder: RunFolder) -> dict:
        """Returns result.json as it then stands. Only a run finished on both sides is finished."""

        def pull_records() -> dict:
            with self._remote.reaching():
                self._owner.before, self._steps_pulled = self._owner.look(), self._remote.steps()
                pull(self._remote, folder)
                result, theirs = folder.reload(), self._remote.result()
            behind = result.get("status") == "finished" and any(
                result.get(key) != theirs.get(key) for key in ("status", "step")
            )
            if behind or result.get("status") != "finished":
                self._remote.check_writable()
            return result | {"status": "uploading"} if behind else result

        return rank_zero_call(self._peers, "reading the remote", pull_records)

    def mirrored(self, local: Checkpoints) -> Checkpoints:
        path, peers = self._path, self._peers
        owner = find_disk_owner(peers, path)
        if peers.fold("counting disks", owner, max) == 0:
            self._checkpoints = MirroredCheckpoints(local, self._remote, owner, self._uploader)
        else:
            collective_call(peers, "locking the run folder", partial(self._lock_disk, owner))
            self._checkpoints = ScatteredCheckpoints(local, self._remote, owner, self._uploader)
        if self._peers.rank == 0 and set(self._checkpoints.on_remote) - set(self._steps_pulled):
            self._remote.download("metrics.jsonl", path / "metrics.jsonl")  # an older job is live
        return self._checkpoints

    def fetch_log(self) -> None:
        collective_call(self._peers, "fetching the log", self._uploader.records.fetch_log)

    def start(self, attempt_id: str, best: int | None) -> None:
        """Takes the remote over for rank 0's attempt, and begins to upload."""
        owner, uploader = self._owner, self._uploader
        known: list[Any] = [owner.before, owner.describe(attempt_id), attempt_id]
        known = rank_zero_call(self._peers, "taking the remote", lambda: known)
        owner.before, owner.ours, self._remote.writer = known
        self._remote.before_writing, self._remote.timeout = owner.check, self._timeout
        if self._peers.rank == 0:
            uploader.submit(partial(uploader.retry, owner.take))
            if self._checkpoints:
                uploader.submit(partial(uploader.retry, self._checkpoints.set_aside_latecomers))
        uploader.start()
        if self._checkpoints:
            self._checkpoints.upload_missing(best)

    def finish(self, status: str) -> None:
        self._activity.enter("save", float("inf"))  # the uploader has its own limit
        # No collective call: rank 0's upload may be waiting for that of a rank which gives up.
        self._uploader.finish(status=status)
        self._peers.barrier("the last upload", float("inf"))

    def _lock_disk(self, owner: int) -> None:
        if 0 < owner == self._peers.rank:  # rank 0 has locked its own
            self._lock = try_lock(self._path / ".lock")
            if self._lock is None:
                raise UsageError(
                    f"{self._path} is in use by another job. Stop it, or choose another run.dir."
                )
