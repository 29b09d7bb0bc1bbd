"""Committing, choosing and pruning checkpoints. A backend's store writes the arrays."""

import logging
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from trainkeel.base import faults, wire
from trainkeel.base.errors import RunError
from trainkeel.base.files import check_guards, replacing, write_atomically, write_json
from trainkeel.cluster.collective import (
    collective_call,
    rank_zero_call,
    rank_zero_record,
    share_out,
)
from trainkeel.cluster.peers import CollectiveError, Peers
from trainkeel.run import frozen, manifest

log = logging.getLogger(__name__)

PROGRESS = "progress.msgpack"
WITNESS = "witness.msgpack"  # added after the commit, so it has a checksum of its own
KEPT = "kept.json"  # marks one that is never pruned, whatever keep_every becomes
HOLDER_FILES = ("state/", frozen.NAME)  # what later checkpoints read of one with frozen arrays
SECONDS_FOR_FILES_TO_APPEAR = 60.0  # a network file system caches listings about this long

# All ranks call it together, each with the files that it is about to read.
Fetch = Callable[[Iterable[Path]], None]
Stamp = dict[Path, tuple[int, int]]  # each file's size and modification time


class ArrayStore(Protocol):
    """One that has `shards(state)` is also told which arrays are `elsewhere`: see frozen.py.

    One that has `is_fetched_on_demand(name)` may be given a `fetch` for such files when it
    restores, so that a disk needs only those that its ranks read: see remote/checkpoints.py.
    """

    def save(self, state: Any, folder: Path) -> Callable[[], list[Path] | manifest.Written]:
        """Returns once `state` may change. The function waits, and lists this rank's files.

        It has returned before the next save begins, so a store may reuse its buffers.
        """

    def restore(self, state: Any, folder: Path) -> Any:
        """Fills the entries that `state` has, whichever process count saved them."""


class Checkpoints:
    def __init__(
        self, run: Path, store: ArrayStore | None, peers: Peers, keep: int = 1, keep_every: int = 0
    ) -> None:
        self.run, self.root = run, run / "checkpoints"
        self.store: Any = store  # without one, checkpoints can be verified and copied
        self.peers, self.keep, self.keep_every = peers, keep, keep_every
        self._finder: frozen.Finder | None = None
        self._whole_holder: dict[int, int] = {}  # of a step's frozen arrays, as `damage` found
        self._stamps: dict[int, Stamp] = {}  # of each holder, when it was known to be whole
        self.owns_local_dir = peers.rank == 0  # the rank that prunes it, and sets checkpoints aside
        self.on_commit: Callable[[int], None] = lambda step: None  # on rank 0, in another thread
        self.trusted_step = 0  # the last checkpoint up to this step is never pruned
        self.writing = False  # this rank's own files
        self._channel = peers.fork()
        self._saving: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self.root / str(step)

    def steps(self, committed: bool = True) -> list[int]:
        """Returns them newest first."""
        return committed_steps(self.run) if committed else _steps(self.root.glob("*"))

    def known_steps(self) -> list[int]:
        """Returns the steps that `damage` can be asked about, newest first."""
        return self.steps()

    def has_whole(self, step: int) -> bool:
        """All ranks must call it."""
        steps = rank_zero_call(self.peers, "listing checkpoints", self.known_steps)
        return step in steps and not self.damage(step)

    def damage(self, step: int) -> str | None:
        """Returns what is wrong with a committed checkpoint, if anything."""
        if problem := self._damage_to_files(step):
            return problem
        record, problems = self._frozen(step), []
        for holder in record.holders:
            if holder == step or not (problem := self._damage_to_holder(holder, record)):
                self._whole_holder[step] = holder
                return None
            problems.append(f"checkpoint {holder}: {problem}")
        return f"its frozen arrays are in {'; and in '.join(problems)}"

    def _damage_to_files(self, step: int, only: tuple[str, ...] = ("",)) -> str | None:
        """Verifies the files whose names start with one of `only`."""
        folder = self.path(step)

        def read() -> manifest.Files:
            return {k: v for k, v in manifest.read(folder, step).items() if k.startswith(only)}

        return find_damage(self.peers, step, read, partial(manifest.verify, folder))

    def _damage_to_holder(self, holder: int, record: frozen.Frozen) -> str | None:
        problem, held = self._damage_to_files(holder, HOLDER_FILES), self._frozen(holder)
        if held.checkpoint != holder or not record.arrays.items() <= held.arrays.items():
            return problem or "it now holds other arrays"
        return problem

    def latest_valid(self, trusted: int | None = None) -> tuple[int | None, dict[int, str]]:
        """Returns the newest step that passes its checksums, and what is wrong with newer ones.

        All ranks get the same answer. With a remote, asking downloads the checkpoint, and a
        damaged local copy is set aside for it.
        """
        damaged: dict[int, str] = {}
        for step in rank_zero_call(self.peers, "listing checkpoints", self.known_steps):
            is_suspect = trusted is not None and step > trusted
            if (problem := "a device was faulty" if is_suspect else self.damage(step)) is None:
                return step, damaged
            damaged[step] = problem
        return None, damaged

    def set_aside(self, damaged: dict[int, str]) -> None:
        """Moves these, and any that were never committed, to set_aside/. Nothing is deleted."""

        def move() -> None:
            for step in sorted({*self._torn(), *damaged} if self.owns_local_dir else ()):
                problem = f"damaged ({damaged[step]})" if step in damaged else "torn (no manifest)"
                if self.path(step).exists():
                    self.shelve(step, problem)

        collective_call(self.peers, "setting checkpoints aside", move)

    def shelve(self, step: int, problem: str) -> None:
        shelf = self.run / "set_aside"
        names = (f"{step}-{problem.split()[0]}-{n}" for n in count(1))
        target = next(shelf / name for name in names if not (shelf / name).exists())
        shelf.mkdir(exist_ok=True)
        self.path(step).rename(target)
        log.warning(f"{self.path(step)} is {problem}. It was moved to {target}.")

    def read_progress(self, step: int) -> dict[str, Any]:
        """All ranks must call it. Only rank 0 reads the file, which has a part for each rank."""
        path, label = self.path(step) / PROGRESS, f"reading checkpoint {step}"
        own = {"position": self.peers.data.rank, "hooks": self.peers.rank}
        return rank_zero_record(self.peers, label, lambda: wire.decode(path.read_bytes()), own)

    def restore(self, step: int, state: Any, **options: Any) -> Any:
        record = self._frozen(step)
        record = record._replace(checkpoint=self._whole_holder.get(step, record.checkpoint))
        folder = self.path(step) / "state"
        return self.store.restore(state, folder, **self._elsewhere(step, record), **options)

    def copy_from(self, source: "Checkpoints", step: int) -> None:
        """Copies another run's checkpoint, and one with its frozen arrays. All ranks call it."""
        if problem := source.damage(step):
            raise RunError(f"{source.path(step)} is damaged: {problem}")

        def copy() -> None:
            for needed in sorted({source._whole_holder[step], step} if self.owns_local_dir else ()):
                old, new = source.path(needed), self.path(needed)
                names = [n for n in manifest.read(old, needed) if (old / n).exists()]
                names += [WITNESS] if (old / WITNESS).exists() else []
                for name in (*names, manifest.NAME):  # it fails last if the source was pruned
                    with replacing(new / name) as draft:
                        shutil.copyfile(old / name, draft)

        collective_call(self.peers, "copying a checkpoint", copy)

    def watch_for_frozen(self, step: int, state: Any) -> None:
        """All ranks call it, with the state that the attempt starts from."""
        if not hasattr(self.store, "shards"):
            return
        record = self._frozen(step)
        for holder in record.holders if record.arrays else ():
            if holder == self._whole_holder.get(step) or not self._damage_to_holder(holder, record):
                self._stamps[holder] = self._stamp(holder)
        shards, cut = self.store.shards(state), getattr(self.store, "corner", frozen.corner)
        self._finder = frozen.Finder(self.peers, shards, record, min(self.keep, 2), cut)

    def save(self, step: int, state: Any, progress: dict[str, Any], best: int | None) -> None:
        """Returns once the state is copied. Writing and committing go on in a thread."""
        self.wait()
        collective_call(self.peers, f"saving checkpoint {step}", lambda: check_guards(self.root))
        record = frozen.Frozen(step, {})
        if self._finder:
            intact = [holder for holder in self._finder.held.holders if self._is_intact(holder)]
            record = self._finder.at_save(step, self.store.shards(state), intact)
        if self.owns_local_dir and record.arrays:  # on every disk, since pruning reads these two
            write_json(self.path(step) / frozen.NAME, record._asdict())
        if self.owns_local_dir and self._is_milestone(step):
            write_json(self.path(step) / KEPT, {"keep_every": self.keep_every})
        written = self.store.save(state, self.path(step) / "state", **self._elsewhere(step, record))
        content = wire.encode(progress)

        def finish() -> None:
            self._commit(step, written, content, best)
            if record.arrays and record.checkpoint == step:
                self._stamps[step] = self._stamp(step)

        self._saving = manifest.in_background("checkpoint", finish)

    def write_witness(self, step: int, value: Any) -> None:
        """Adds rank 0's plain data to a checkpoint, in a thread, once that is committed."""
        saving, content = self._saving, wire.seal(value)

        def write() -> None:
            if saving:
                saving.result()
            self._write_witness(step, content)

        if self.peers.rank == 0:
            self._saving = manifest.in_background("checkpoint", write)

    def read_witness(self, step: int) -> Any:
        """Returns None if it is absent or damaged. All ranks must call it."""

        def read() -> Any:
            return wire.unseal(self._read_witness(step) or b"")

        return rank_zero_call(self.peers, f"reading checkpoint {step}", read)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self, timeout: float | None = None) -> None:
        if self._saving and (error := self._saving.exception(timeout)):
            blamed = error.ranks if isinstance(error, CollectiveError) else ()
            raise CollectiveError(str(error), blamed, phase="save") from error
        self._saving = None

    def _read(self, step: int, name: str) -> bytes | None:
        return path.read_bytes() if (path := self.path(step) / name).exists() else None

    def _read_witness(self, step: int) -> bytes | None:
        return self._read(step, WITNESS)

    def _write_witness(self, step: int, content: bytes) -> None:
        if self.path(step).exists():
            write_atomically(self.path(step) / WITNESS, content)

    def _frozen(self, step: int) -> frozen.Frozen:
        return frozen.parse(step, self._read(step, frozen.NAME))

    def _elsewhere(self, step: int, record: frozen.Frozen) -> dict[str, Any]:
        """Returns the store's argument with the folder of each array that this step leaves out."""
        homes = dict.fromkeys(record.arrays, self.path(record.checkpoint) / "state")
        return {} if record.checkpoint == step else {"elsewhere": homes}

    def _stamp(self, holder: int) -> Stamp:
        folder, stamp = self.path(holder), {}
        if self.owns_local_dir:
            for path in (folder / manifest.NAME, folder / frozen.NAME, *folder.glob("state/**/*")):
                with suppress(FileNotFoundError):
                    stamp[path] = (found := path.stat()).st_size, found.st_mtime_ns
        return stamp

    def _is_intact(self, holder: int) -> bool:
        """Whether no file that a new checkpoint would rely on has gone or been written to."""
        return holder in self._stamps and self._stamps[holder] == self._stamp(holder)

    def _commit(
        self, step: int, written: Callable[[], Any], progress: bytes, best: int | None
    ) -> None:
        peers, folder, label = self._channel, self.path(step), f"saving checkpoint {step}"

        def describe_own() -> manifest.Files:
            self.writing = True
            check_guards(folder)
            own = written()
            own = own if isinstance(own, dict) else manifest.describe_files(own)
            if peers.rank == 0:
                check_guards(folder)
                own |= manifest.write_files({folder / PROGRESS: [progress]})
                records = filter(Path.exists, (folder / frozen.NAME, folder / KEPT))
                own |= manifest.describe_files(records)
            faults.trip("save", step)
            self.writing = False
            return manifest.entries(folder, own, peers.rank)

        own = collective_call(peers, label, describe_own)
        files = peers.fold(label, own, lambda a, b: a | b, share=False)
        collective_call(peers, label, lambda: self._publish(step, own, files, best))

    def _publish(
        self, step: int, own: manifest.Files, files: manifest.Files, best: int | None
    ) -> None:
        """`own` are this rank's files. On rank 0, `files` are all ranks'."""
        if self.peers.rank == 0:
            _await_files(self.path(step), files.keys() - own.keys())
            manifest.write(self.path(step), step, files)
            self.on_commit(step)
            self._prune(self.steps(), best)

    def _torn(self) -> set[int]:
        return set(self.steps(committed=False)) - set(self.steps())

    def _is_milestone(self, step: int) -> bool:
        return self.keep_every > 0 and step % self.keep_every == 0

    def _to_keep(self, steps: list[int], pinned: Iterable[int | None], read: Callable) -> set[int]:
        """`read` returns a file of a checkpoint, from the disk or from the remote."""
        trusted = max((step for step in steps if step <= self.trusted_step), default=None)
        pinned = {*steps[: self.keep], *pinned, trusted}
        kept = [s for s in steps if s in pinned or self._is_milestone(s) or read(s, KEPT)]
        return {*kept, *(h for s in kept for h in frozen.parse(s, read(s, frozen.NAME)).holders)}

    def _prune(self, steps: list[int], *pinned: int | None) -> None:
        kept = self._to_keep(steps, pinned, self._read)
        for step in steps:
            if step not in kept:
                # Renamed first, so that a kill can't leave half of it under a step's name.
                self.path(step).rename(self.run / f".pruned-{step}-{time.time_ns()}")
        for path in self.run.glob(".pruned-*"):
            shutil.rmtree(path, ignore_errors=True)


def committed_steps(run: Path) -> list[int]:
    return _steps(path.parent for path in run.glob(f"checkpoints/*/{manifest.NAME}"))


def _steps(folders: Iterable[Path]) -> list[int]:
    return sorted((int(p.name) for p in folders if p.name.isdecimal() and p.is_dir()), reverse=True)


def find_damage(
    peers: Peers,
    step: int,
    read: Callable[[], manifest.Files],
    verify: Callable[[manifest.Files], None],
) -> str | None:
    """Rank 0 reads the manifest, and each rank verifies a share of its files."""
    label, problems = f"verifying checkpoint {step}", []

    def noting_damage(function: Callable[[], Any]) -> Any:
        try:
            return function()
        except (manifest.Damaged, FileNotFoundError) as problem:
            problems.append(str(problem))
            return []

    share = share_out(peers, label, lambda: noting_damage(lambda: list(read().items())))
    collective_call(peers, label, lambda: noting_damage(lambda: verify(dict(share))))
    return peers.fold(label, next(iter(problems), None), lambda a, b: a or b)


def _await_files(folder: Path, files: Iterable[str]) -> None:
    deadline = time.monotonic() + SECONDS_FOR_FILES_TO_APPEAR
    for name in files:
        while not (folder / name).exists():
            if time.monotonic() > deadline:
                raise RunError(
                    f"rank 0 can't see {folder / name}. Put run.dir on a disk that all nodes "
                    "share, or set run.remote."
                )
            time.sleep(0.5)
