"""Committing, choosing and pruning checkpoints. A backend's store writes the arrays."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from trainkeel.base import faults, wire
from trainkeel.base.errors import RunError
from trainkeel.base.files import check_guards
from trainkeel.cluster.collective import collective_call, rank_zero_call, share_out
from trainkeel.cluster.peers import CollectiveError, Peers
from trainkeel.run import manifest

log = logging.getLogger(__name__)

PROGRESS = "progress.msgpack"
SECONDS_FOR_FILES_TO_APPEAR = 60.0  # a network file system caches listings about this long


class ArrayStore(Protocol):
    def save(self, state: Any, folder: Path) -> Callable[[], list[Path]]:
        """Returns once `state` may change. The function waits, and lists this rank's files."""

    def restore(self, state: Any, folder: Path) -> Any:
        """Fills the entries that `state` has, whichever process count saved them."""


class Checkpoints:
    def __init__(self, run: Path, store: ArrayStore, peers: Peers, keep: int = 1) -> None:
        self.root = run / "checkpoints"
        self.store, self.peers, self.keep = store, peers, keep
        self.owns_local_dir = peers.rank == 0  # the rank that prunes it, and sets checkpoints aside
        self.on_commit: Callable[[int], None] = lambda step: None  # on rank 0, in another thread
        self.writing = False  # this rank's own files
        self._channel = peers.fork()
        self._saving: Future[None] | None = None

    def path(self, step: int) -> Path:
        return self.root / str(step)

    def steps(self, committed: bool = True) -> list[int]:
        """Newest first."""
        found = [int(p.name) for p in self.root.glob("*") if p.name.isdecimal() and p.is_dir()]
        has_manifest = [step for step in found if (self.path(step) / manifest.NAME).exists()]
        return sorted(has_manifest if committed else found, reverse=True)

    def known_steps(self) -> list[int]:
        """Those that `damage` can be asked about, newest first."""
        return self.steps()

    def damage(self, step: int) -> str | None:
        """What is wrong with a committed checkpoint."""
        folder = self.path(step)
        read, verify = partial(manifest.read, folder, step), partial(manifest.verify, folder)
        return find_damage(self.peers, step, read, verify)

    def latest_valid(self) -> tuple[int | None, dict[int, str]]:
        """The newest step that passes its checksums, and what is wrong with each newer one.

        All ranks get the same answer. With a remote, asking downloads the checkpoint, and a
        damaged local copy is set aside for it.
        """
        damaged: dict[int, str] = {}
        for step in rank_zero_call(self.peers, "listing checkpoints", self.known_steps):
            if (problem := self.damage(step)) is None:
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
        shelf = self.root.with_name("set_aside")
        names = (f"{step}-{problem.split()[0]}-{n}" for n in count(1))
        target = next(shelf / name for name in names if not (shelf / name).exists())
        shelf.mkdir(exist_ok=True)
        self.path(step).rename(target)
        log.warning(f"{self.path(step)} is {problem}. It was moved to {target}.")

    def read_progress(self, step: int) -> dict[str, Any]:
        return wire.decode((self.path(step) / PROGRESS).read_bytes())

    def restore(self, step: int, state: Any) -> Any:
        return self.store.restore(state, self.path(step) / "state")

    def save(self, step: int, state: Any, progress: dict[str, Any], best: int | None) -> None:
        """Returns once the state is copied. Writing and committing go on in a thread."""
        self.wait()
        collective_call(self.peers, f"saving checkpoint {step}", lambda: check_guards(self.root))
        written = self.store.save(state, self.path(step) / "state")
        saving: Future[None] = Future()
        self._saving = saving
        content = wire.encode(progress)

        def finish() -> None:
            try:
                self._commit(step, written, content, best)
                saving.set_result(None)
            except BaseException as error:
                blamed = error.ranks if isinstance(error, CollectiveError) else ()
                failure = CollectiveError(str(error), blamed, phase="save")
                failure.__cause__ = error
                saving.set_exception(failure)

        threading.Thread(target=finish, name="checkpoint", daemon=True).start()

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self, timeout: float | None = None) -> None:
        if self._saving:
            self._saving.result(timeout)
            self._saving = None

    def _commit(
        self, step: int, written: Callable[[], list[Path]], progress: bytes, best: int | None
    ) -> None:
        peers, folder, label = self._channel, self.path(step), f"saving checkpoint {step}"

        def describe_own() -> manifest.Files:
            self.writing = True
            check_guards(folder)
            paths = written()
            if peers.rank == 0:
                check_guards(folder)
                paths.append(folder / PROGRESS)
                paths[-1].write_bytes(progress)
            faults.trip("save", step)
            described = manifest.describe_files(folder, paths)
            self.writing = False
            return described

        own = collective_call(peers, label, describe_own)
        files = peers.fold(label, own, lambda a, b: a | b, share=False)
        collective_call(peers, label, lambda: self._publish(step, own, files, best))

    def _publish(
        self, step: int, own: manifest.Files, files: manifest.Files, best: int | None
    ) -> None:
        """`own` are this rank's files. On rank 0, `files` are all ranks'."""
        if self.peers.rank == 0:
            _await_files(self.path(step), files)
            manifest.write(self.path(step), step, files)
            self.on_commit(step)
            self._prune(self.steps(), best)

    def _torn(self) -> set[int]:
        return set(self.steps(committed=False)) - set(self.steps())

    def _prune(self, steps: list[int], best: int | None) -> None:
        for step in steps[self.keep :]:
            if step != best:
                # Renamed first, so that a kill can't leave half of it under a step's name.
                self.path(step).rename(self.root.with_name(f".pruned-{step}-{time.time_ns()}"))
        for path in self.root.parent.glob(".pruned-*"):
            shutil.rmtree(path, ignore_errors=True)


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


def _await_files(folder: Path, files: manifest.Files) -> None:
    deadline = time.monotonic() + SECONDS_FOR_FILES_TO_APPEAR
    for name in files:
        while not (folder / name).exists():
            if time.monotonic() > deadline:
                raise RunError(
                    f"rank 0 can't see {folder / name}. Put run.dir on a disk that all nodes "
                    "share, or set run.remote."
                )
            time.sleep(0.5)
