"""Checkpoints that are also on the remote, for ranks that may not share a disk.

Each rank uploads the files that it wrote, and rank 0 then uploads the manifest. On each disk, one
rank owns the folder, and prunes and sets aside.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from trainkeel.base import faults
from trainkeel.base.files import write_atomically
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.remote.location import Location
from trainkeel.remote.uploader import Uploader
from trainkeel.run import manifest
from trainkeel.run.checkpoints import PROGRESS, WITNESS, Checkpoints
from trainkeel.run.manifest import in_threads

log = logging.getLogger(__name__)


class FetchingCheckpoints(Checkpoints):
    """Downloads a checkpoint when it is asked for and isn't whole here."""

    def __init__(self, local: Checkpoints, remote: Location, owns_local_dir: bool) -> None:
        super().__init__(local.run, local.store, local.peers, local.keep, local.keep_every)
        self.remote, self.owns_local_dir = remote, owns_local_dir
        self.on_remote = remote.steps() if owns_local_dir else []

    def known_steps(self) -> list[int]:
        return sorted({*self.steps(), *self.on_remote}, reverse=True)

    def _damage_to_files(self, step: int, only: tuple[str, ...] = ("",)) -> str | None:
        label = f"downloading checkpoint {step}"
        found = collective_call(self.peers, label, partial(self._fetch, step))
        found = self.peers.fold(label, found, lambda a, b: a or b)
        return found or super()._damage_to_files(step, only)

    def _read_witness(self, step: int) -> bytes | None:
        return self._read(step, WITNESS) or self._remote_witness(step)

    def _remote_witness(self, step: int) -> bytes | None:
        return self.remote.read(f"checkpoints/{step}/{WITNESS}") if step in self.on_remote else None

    def _fetch(self, step: int) -> str | None:
        folder = self.path(step)
        if step not in self.on_remote:
            return None
        if step in self.steps():
            try:
                manifest.verify(folder, manifest.read(folder, step))
                return None
            except manifest.Damaged as problem:
                self.shelve(step, f"damaged ({problem})")
        log.info(f"Downloading checkpoint {step} from {self.remote.url}.")
        if found := self._damage_in(lambda: self._download(self.remote.checkpoint_files(step))):
            return found
        if witness := self._remote_witness(step):
            write_atomically(folder / WITNESS, witness)
        self.remote.download(f"checkpoints/{step}/{manifest.NAME}", folder / manifest.NAME)
        return None

    def _download(self, files: manifest.Files) -> None:
        def download(name: str) -> None:
            with suppress(manifest.Damaged):  # the disk may have it from an earlier attempt
                return manifest.verify_file(self.run, name, files[name])
            self.remote.download(name, self.run / name)
            manifest.verify_file(self.run, name, files[name])

        in_threads(download, files)

    def _damage_in(self, work: Callable[[], None]) -> str | None:
        try:
            work()
        except (manifest.Damaged, FileNotFoundError) as problem:
            return f"on {self.remote.url}: {problem}"
        return None


class MirroredCheckpoints(FetchingCheckpoints):
    """For ranks that all share one disk, where a checkpoint is committed before it is uploaded."""

    def __init__(
        self, local: Checkpoints, remote: Location, disk_owner: int, uploader: Uploader
    ) -> None:
        super().__init__(local, remote, local.peers.rank == disk_owner)
        self._uploader = uploader
        self._uploads = self.peers.fork()
        self._uploads.timeout = float("inf")  # another rank may be sitting out an outage
        self._uploading: int | None = None
        self._lost_on_remote: set[int] = set()  # holders of frozen arrays that lack a file there
        self._read_remote = cache(lambda step, name: remote.read(f"checkpoints/{step}/{name}"))

    def set_aside(self, damaged: dict[int, str]) -> None:
        super().set_aside(damaged)
        if self.peers.rank == 0:
            for step in sorted(set(damaged) & set(self.on_remote)):
                self._shelve_on_remote(step, "damaged")
                self.on_remote.remove(step)
            self._uploader.records.checkpoint = max(self.on_remote, default=None)

    def set_aside_latecomers(self) -> None:
        """Sets aside what an older job uploaded after this one had chosen where to start."""
        for step in sorted(set(self.remote.steps()) - set(self.on_remote)):
            self._shelve_on_remote(step, "diverged")

    def check(self) -> None:
        super().check()
        self._uploader.check()

    def upload_missing(self, best: int | None) -> None:
        """Uploads what an earlier attempt committed here, but didn't get to upload."""
        missing = {}
        if self.peers.rank == 0:
            for step in sorted(set(self.steps()) - set(self.on_remote)):
                with suppress(manifest.Damaged):
                    missing[step] = manifest.read(self.path(step), step)
        for step in self.peers.fold("listing uploads", list(missing), lambda first, _: first):
            files = missing.get(step, {})
            self._uploader.submit(partial(self._upload, step, files, files, best), retried=False)
        for step in self.steps() if self.peers.rank == 0 else ():
            if witness := self._read(step, WITNESS):
                self._upload_witness(step, witness)

    def _write_witness(self, step: int, content: bytes) -> None:
        super()._write_witness(step, content)
        self._upload_witness(step, content)

    def _upload_witness(self, step: int, content: bytes) -> None:
        def upload() -> None:
            if self.remote.exists(f"checkpoints/{step}/{manifest.NAME}"):
                self.remote.upload(f"checkpoints/{step}/{WITNESS}", content)

        self._uploader.submit(upload)

    def _is_intact(self, holder: int) -> bool:
        return holder not in self._lost_on_remote and super()._is_intact(holder)

    def _find_lost_holders(self, step: int) -> None:
        """Has the next save write frozen arrays again, if the remote has lost a file of theirs."""
        for holder in set(self._frozen(step).holders) - {step}:
            there = set(self.remote.files(f"checkpoints/{holder}"))
            with suppress(manifest.Damaged):
                if self.remote.checkpoint_files(holder).keys() <= there:
                    continue
            self._lost_on_remote.add(holder)

    def _shelve_on_remote(self, step: int, problem: str) -> None:
        shelf = f"set_aside/{step}-{problem}-{time.time_ns()}"
        self.remote.remove_checkpoint(step, keep_as=shelf)
        log.warning(f"Checkpoint {step} on {self.remote.url} was moved to {shelf}.")

    def _torn(self) -> set[int]:
        return super()._torn() - set(self.on_remote)

    def _publish(
        self, step: int, own: manifest.Files, files: manifest.Files, best: int | None
    ) -> None:
        super()._publish(step, own, files, best)
        self._uploader.submit(partial(self._upload, step, own, files, best), retried=False)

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

        sent = retry(lambda: all(in_threads(send, own)))
        faults.trip("upload", step)
        if self._uploads.fold(f"uploading {step}", sent, bool.__and__) and self.peers.rank == 0:
            retry(self._uploader.records.push)  # the curves up to this step must be there first
            name = f"checkpoints/{step}/{manifest.NAME}"
            retry(partial(self.remote.upload, name, manifest.render(step, files)))
            self._note_upload(step)
            retry(partial(self._find_lost_holders, step))
            self._uploader.tidy("prune checkpoints", partial(self._prune_remote, step, best))
        self._uploading = None

    def _note_upload(self, step: int) -> None:
        records = self._uploader.records
        records.checkpoint = max(step, records.checkpoint or 0)

    def _prune_remote(self, uploaded: int, best: int | None) -> None:
        """Later steps may have been uploaded since, or be on their way, and are left alone."""
        steps = self.remote.steps()
        newer = [step for step in steps if step > uploaded]
        pinned = [best, *newer, *steps[len(newer) :][: self.keep]]
        kept = self._to_keep(steps, pinned, self._read_remote)
        for step in self.remote.steps(committed=False):
            if step < uploaded and step not in kept:
                self.remote.remove_checkpoint(step)


class ScatteredCheckpoints(MirroredCheckpoints):
    """For several disks. No one folder is whole, so only the remote's manifest commits.

    A disk downloads only what its ranks read. First each file goes to the rank that wrote it, which
    verifies it. With the same layout as before, that is nearly all, and a restore fetches the rest.
    """

    def __init__(
        self, local: Checkpoints, remote: Location, disk_owner: int, uploader: Uploader
    ) -> None:
        super().__init__(local, remote, disk_owner, uploader)
        self._disk, self._has_saved = disk_owner, False
        self._is_fetched_on_demand = getattr(self.store, "is_fetched_on_demand", None)
        # Only rank 0 fills these, since they grow with the job.
        self._files: manifest.Files = {}
        self._disks_with: dict[str, set[int]] = {}

    def known_steps(self) -> list[int]:
        if self._has_saved:
            self._uploader.flush()
            self.on_remote = self.remote.steps()
        return super().known_steps()

    def restore(self, step: int, state: Any, **options: Any) -> Any:
        fetching = {"fetch": self._fetch_shards} if self._is_fetched_on_demand else {}
        return super().restore(step, state, **options, **fetching)

    def upload_missing(self, best: int | None) -> None:
        """Does nothing, since no disk has a whole checkpoint."""

    def _damage_to_files(self, step: int, only: tuple[str, ...] = ("",)) -> str | None:
        peers, label = self.peers, f"downloading checkpoint {step}"
        if not rank_zero_call(peers, label, lambda: step in self.on_remote):
            return Checkpoints._damage_to_files(self, step, only)  # each disk needs a whole copy
        collective_call(peers, label, partial(self._shelve_if_diverged, step))
        by_rank: dict[int | None, list[str]] = defaultdict(list)  # None stands for every disk

        def assign() -> None:
            log.info(f"Downloading what the disks lack of checkpoint {step} from {self.remote.url}")
            for name, entry in self.remote.checkpoint_files(step).items():
                self._files[name], self._disks_with[name] = entry, set()
                writer = entry.get("rank", 0) % peers.size
                by_rank[None if self._is_read_by_all(name.split("/", 2)[2]) else writer] += [name]

        def share(asker: list[int]) -> manifest.Files:
            rank, disk = asker
            return self._lacking([disk, by_rank[rank] + (by_rank[None] if rank == disk else [])])

        if problem := rank_zero_call(peers, label, lambda: self._damage_in(assign)):
            return problem
        download = partial(self._download, peers.ask(label, [peers.rank, self._disk], share))
        problem = collective_call(peers, label, lambda: self._damage_in(download))
        return peers.fold(label, problem, lambda a, b: a or b)

    def _fetch_shards(self, paths: Iterable[Path]) -> None:
        label = "downloading the shards to restore"
        names = sorted({path.relative_to(self.run).as_posix() for path in paths})
        own = self.peers.ask(label, [self._disk, names], self._lacking)
        collective_call(self.peers, label, lambda: self._download(own))

    def _lacking(self, asked: list[Any]) -> manifest.Files:
        """Of the ranks on one disk that ask for a file, the first gets it for all."""
        disk, names = asked
        new = [name for name in names if name in self._files and disk not in self._disks_with[name]]
        for name in new:
            self._disks_with[name].add(disk)
        return {name: self._files[name] for name in new}

    def _read_witness(self, step: int) -> bytes | None:
        """The disk's may be of a checkpoint that never reached the remote."""
        return self._remote_witness(step) if step in self.on_remote else self._read(step, WITNESS)

    def _is_read_by_all(self, name: str) -> bool:
        if name.startswith("state/") and self._is_fetched_on_demand:
            return not self._is_fetched_on_demand(name.removeprefix("state/"))
        return name != PROGRESS

    def _shelve_if_diverged(self, step: int) -> None:
        """Rank 0's disk has been compared with the remote, but the others haven't."""
        if self.owns_local_dir and self.peers.rank > 0 and step in self.steps():
            theirs = self.remote.read(f"checkpoints/{step}/{manifest.NAME}")
            if theirs != (self.path(step) / manifest.NAME).read_bytes():
                self.shelve(step, "diverged (the remote has another)")

    def _publish(
        self, step: int, own: manifest.Files, files: manifest.Files, best: int | None
    ) -> None:
        if self.owns_local_dir:
            self._prune(self.steps(committed=False), best)
        self._has_saved = True
        self._uploader.submit(partial(self._upload, step, own, files, best), retried=False)

    def _note_upload(self, step: int) -> None:
        super()._note_upload(step)
        self.on_commit(step)
