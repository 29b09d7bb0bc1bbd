"""Checkpoints that are also on the remote, for ranks that may not share a disk.

Each rank uploads the files that it wrote, and rank 0 then uploads the manifest. On each disk, one
rank owns the folder, and downloads, prunes and sets aside.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

from trainkeel.base import faults
from trainkeel.base.files import write_atomically
from trainkeel.cluster.collective import collective_call
from trainkeel.remote.history import check_same_run
from trainkeel.remote.location import Location
from trainkeel.remote.uploader import Uploader
from trainkeel.run import manifest
from trainkeel.run.checkpoints import Checkpoints

log = logging.getLogger(__name__)

TRANSFERS = 8  # files in flight


class FetchingCheckpoints(Checkpoints):
    """Downloads a checkpoint when it is asked for and isn't whole here."""

    def __init__(self, local: Checkpoints, remote: Location, owns_local_dir: bool) -> None:
        super().__init__(local.root.parent, local.store, local.peers, local.keep, local.keep_every)
        self.remote, self.owns_local_dir = remote, owns_local_dir
        if owns_local_dir:
            check_same_run(remote, local.root.parent)
        self.on_remote = remote.steps() if owns_local_dir else []

    def known_steps(self) -> list[int]:
        return sorted({*self.steps(), *self.on_remote}, reverse=True)

    def damage(self, step: int) -> str | None:
        label = f"downloading checkpoint {step}"
        found = collective_call(self.peers, label, partial(self._fetch, step))
        return self.peers.fold(label, found, lambda a, b: a or b) or super().damage(step)

    def _fetch(self, step: int) -> str | None:
        folder, name = self.path(step), f"checkpoints/{step}"
        if step not in self.on_remote:
            return None
        if step in self.steps():
            try:
                manifest.verify(folder, manifest.read(folder, step))
                return None
            except manifest.Damaged as problem:
                self.shelve(step, f"damaged ({problem})")
        log.info(f"Downloading checkpoint {step} from {self.remote.url}.")
        try:
            content = self.remote.read(f"{name}/{manifest.NAME}") or b""
            files = manifest.parse(content, step, f"{self.remote.url}/{name}")
            with ThreadPoolExecutor(TRANSFERS) as pool:
                list(pool.map(lambda f: self.remote.download(f"{name}/{f}", folder / f), files))
            manifest.verify(folder, files)
        except (manifest.Damaged, FileNotFoundError) as problem:
            return f"on {self.remote.url}: {problem}"
        write_atomically(folder / manifest.NAME, content)
        return None


class MirroredCheckpoints(FetchingCheckpoints):
    def __init__(
        self, local: Checkpoints, remote: Location, owns_local_dir: bool, uploader: Uploader
    ) -> None:
        super().__init__(local, remote, owns_local_dir)
        self._uploader = uploader
        self._uploads = self.peers.fork()
        self._uploads.timeout = float("inf")  # another rank may be sitting out an outage
        self._uploading: int | None = None
        self._read_remote = cache(lambda step, name: remote.read(f"checkpoints/{step}/{name}"))
        # With several disks no one folder is whole, and only the remote's manifest commits.
        self._one_disk = self.peers.fold("counting disks", int(owns_local_dir), int.__add__) == 1

    def set_aside(self, damaged: dict[int, str]) -> None:
        super().set_aside(damaged)
        if self.peers.rank == 0:
            for step in sorted(set(damaged) & set(self.on_remote)):
                self._shelve_on_remote(step, "damaged")
                self.on_remote.remove(step)
            self._uploader.records.checkpoint = max(self.on_remote, default=None)

    def set_aside_latecomers(self) -> None:
        """Those that an older job uploaded after this one had chosen where to start."""
        for step in sorted(set(self.remote.steps()) - set(self.on_remote)):
            self._shelve_on_remote(step, "diverged")

    def check(self) -> None:
        super().check()
        self._uploader.check()

    def upload_missing(self, best: int | None) -> None:
        """Those that an earlier attempt committed here, but didn't get to upload."""
        missing = {}
        if self._one_disk and self.peers.rank == 0:
            for step in sorted(set(self.steps()) - set(self.on_remote)):
                with suppress(manifest.Damaged):
                    missing[step] = manifest.read(self.path(step), step)
        for step in self.peers.fold("listing uploads", list(missing), lambda first, _: first):
            files = missing.get(step, {})
            self._uploader.submit(partial(self._upload, step, files, files, best))

    def _shelve_on_remote(self, step: int, problem: str) -> None:
        shelf = f"set_aside/{step}-{problem}-{time.time_ns()}"
        self.remote.remove_checkpoint(step, keep_as=shelf)
        log.warning(f"Checkpoint {step} on {self.remote.url} was moved to {shelf}.")

    def _fetch(self, step: int) -> str | None:
        """Rank 0's disk has been compared with the remote, but the others haven't."""
        if self.peers.rank > 0 and step in self.on_remote and step in self.steps():
            theirs = self.remote.read(f"checkpoints/{step}/{manifest.NAME}")
            if theirs != (self.path(step) / manifest.NAME).read_bytes():
                self.shelve(step, "diverged (the remote has another)")
        return super()._fetch(step)

    def _torn(self) -> set[int]:
        return super()._torn() - set(self.on_remote)

    def _publish(
        self, step: int, own: manifest.Files, files: manifest.Files, best: int | None
    ) -> None:
        if self._one_disk:
            super()._publish(step, own, files, best)
        elif self.owns_local_dir:
            self._prune(self.steps(committed=False), best)
        self._uploader.submit(partial(self._upload, step, own, files, best))

    def _prune(self, steps: list[int], *pinned: int | None) -> None:
        super()._prune(steps, *pinned, self._uploading)

    def _upload(
        self, step: int, own: manifest.Files, files: manifest.Files, best: int | None
    ) -> None:
        """Runs in every rank's upload thread, for the same steps in the same order."""
        retry, folder = self._uploader.retry, self.path(step)
        self._uploading = step

        def send(name: str) -> bool:
            if present := (folder / name).exists():  # an outage may have outlasted it
                self.remote.upload(f"checkpoints/{step}/{name}", folder / name)
            return present

        with ThreadPoolExecutor(TRANSFERS) as pool:
            sent = retry(lambda: all(list(pool.map(send, own))))
        faults.trip("upload", step)
        if self._uploads.fold(f"uploading {step}", sent, bool.__and__) and self.peers.rank == 0:
            retry(self._uploader.records.push)  # the curves up to this step must be there first
            name = f"checkpoints/{step}/{manifest.NAME}"
            retry(partial(self.remote.upload, name, manifest.render(step, files)))
            records = self._uploader.records
            records.checkpoint = max(step, records.checkpoint or 0)
            if not self._one_disk:
                self.on_commit(step)
            retry(partial(self._prune_remote, best))
        self._uploading = None

    def _prune_remote(self, best: int | None) -> None:
        kept = self._to_keep(self.remote.steps(), [best], self._read_remote)
        for step in self.remote.steps(committed=False):
            if step < max(kept) and step not in kept:
                self.remote.remove_checkpoint(step)
