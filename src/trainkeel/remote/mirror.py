"""Keeping a run and its remote copy in step, from the first download to the last upload."""

from pathlib import Path
from typing import IO

from trainkeel.base.errors import UsageError
from trainkeel.base.files import try_lock
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.remote.checkpoints import MirroredCheckpoints
from trainkeel.remote.location import Location
from trainkeel.remote.records import Pusher, pull
from trainkeel.remote.uploader import Uploader
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import RunFolder


class Mirror:
    def __init__(
        self, url: str, timeout: float, path: Path, peers: Peers, activity: Activity
    ) -> None:
        self._path, self._peers, self._activity = path, peers, activity
        self._remote = Location(url)
        if self._remote.is_folder(path):  # uploads would replace files being appended to
            raise UsageError(f"run.remote={url} is the run folder itself. Choose another place.")
        records = Pusher(self._remote, path, self._peers.rank)
        self._uploader = Uploader(url, records, timeout)
        self._checkpoints: MirroredCheckpoints | None = None
        self._lock: IO[str] | None = None

    def pull(self, folder: RunFolder) -> dict:
        """Returns result.json as it then stands. Only a run finished on both sides is finished."""

        def pull_records() -> dict:
            with self._remote.reaching():
                pull(self._remote, folder.path, folder.result)
                result, theirs = folder.reload(), self._remote.result()
            behind = result.get("status") == "finished" and theirs.get("status") != "finished"
            return result | {"status": "uploading"} if behind else result

        return rank_zero_call(self._peers, "reading the remote", pull_records)

    def mirrored(self, local: Checkpoints) -> Checkpoints:
        path = self._path
        if self._peers.rank > 0:  # rank 0 holds the lock on its disk, so a free one is on another
            path.mkdir(parents=True, exist_ok=True)
            self._lock = try_lock(path / ".lock")
        owns_local_dir = self._peers.rank == 0 or self._lock is not None
        self._checkpoints = MirroredCheckpoints(local, self._remote, owns_local_dir, self._uploader)
        return self._checkpoints

    def fetch_log(self) -> None:
        collective_call(self._peers, "fetching the log", self._uploader.records.fetch_log)

    def start(self, best: int | None) -> None:
        self._uploader.start()
        if self._checkpoints:
            self._checkpoints.upload_missing(best)

    def finish(self, status: str) -> None:
        self._activity.enter("save", float("inf"))  # the uploader has its own limit
        # No collective call: rank 0's upload may be waiting for that of a rank which gives up.
        self._uploader.finish(status=status)
        self._peers.barrier("the last upload", float("inf"))
