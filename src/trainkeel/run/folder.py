"""Taking a run folder, and keeping its result.json."""

import json
import logging
import os
import secrets
import shutil
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from omegaconf import OmegaConf

from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.files import guard, try_lock, write_atomically, write_json
from trainkeel.base.undo import after_job
from trainkeel.cluster.failure import Failure
from trainkeel.config.build import escape
from trainkeel.run import migrate

log = logging.getLogger(__name__)

FORMAT = 1
SETUP = ("config.yaml", "data.json")
HOME = ".home"  # records where the run last ran
FOLLOW_RECORD = "follow.json"  # in follow-<key>/: when the attempt began that the scores there fit
SECONDS_BETWEEN_HEARTBEATS = 10.0


class RunFolder:
    """Rank 0 claims it, which only locks and reads, and begins once all checks have passed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.result: dict[str, Any] = {}
        self.original: Path | None = None  # where it was copied from, until it has its own id
        self._lock: IO[str] | None = None
        self._holder = ""  # what this job wrote in the lock file
        self._created: list[Path] = []
        self._adopted: list[Path] = []
        self._updating = threading.Lock()

    def claim(self) -> dict[str, Any]:
        """Returns the run's result so far, which is empty for a new run."""
        lock = self.path / ".lock"
        try:
            self._read()  # before the lock file goes into what may be someone else's folder
            self._created = [p for p in (lock, self.path, *self.path.parents) if not p.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = try_lock(lock)
        except OSError as error:
            raise UsageError(f"Can't use {self.path}: {error.strerror}. Check run.dir.") from None
        if self._lock is None:
            self._created = []
            raise UsageError(
                f"{self.path} is in use by a running job ({lock.read_text() or 'starting'}). "
                "Stop that job, or choose another run.dir."
            )
        after_job(self._lock.close)
        send_heartbeats(lambda: os.utime(lock))  # for machines that can't see this one's locks
        guard(self.path, self._check_owned)
        self.result = self._read()
        self.original = _find_original(self.path, self.result.get("id"))
        return self.result

    def abandon(self) -> None:
        """Removes what claiming created, if the run never began."""
        for path in self._adopted if self._adopted and self._is_owned() else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        for path in self._created if not self._lock or self._is_owned() else ():
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()

    def adopt(self, made: Path, setup: tuple[dict, dict], **fields: Any) -> dict[str, Any]:
        """Becomes a stopped run with the checkpoints and curves in `made`. Returns its result."""
        moved = ("metrics.jsonl", "checkpoints", "best.safetensors")
        if "attempt_id" not in self.result:
            self._adopted = [self.path / name for name in (*moved, *SETUP, "result.json")]
        self.update(format=FORMAT, status="preempted", **fields)
        self._write_setup(*setup)
        shutil.rmtree(self.path / "checkpoints", ignore_errors=True)  # of a try that was killed
        for name in moved:
            if (made / name).exists():
                (made / name).replace(self.path / name)
        return self.result

    def begin(self, config: dict[str, Any], data: dict[str, Any], **fields: Any) -> None:
        self._created, self._adopted = [], []
        if self._lock:
            self._holder = f"process {os.getpid()} on {socket.gethostname()}"
            self._lock.truncate(0)
            self._lock.write(self._holder)
            self._lock.flush()
        fresh = {"format": FORMAT, "id": secrets.token_hex(6), "step": 0, "metrics": {}}
        self.result = fresh | {k: v for k, v in self.result.items() if k != "error"}
        if self.original:
            old, where = self.result["id"], str(self.original)
            parent = {"id": old, "dir": where, "step": self.result["step"]}
            self.result |= {"id": fresh["id"], "parent": parent}
            log.info(f"This is a copy of run {old} in {where}. It goes on as run {fresh['id']}.")
        self.update(status="running", attempt_id=secrets.token_hex(6), **fields)
        mark_home(self.path)
        self._write_setup(config, data)

    def _write_setup(self, config: dict[str, Any], data: dict[str, Any]) -> None:
        write_json(self.path / "data.json", data)
        write_atomically(self.path / "config.yaml", OmegaConf.to_yaml(escape(config)).encode())

    def update(self, **fields: Any) -> None:
        with self._updating:
            self.result |= fields
            write_json(self.path / "result.json", self.result)

    def _is_owned(self) -> bool:
        """Whether the lock file at this path is still the one that this job holds."""
        assert self._lock
        descriptor, holder = self._lock.fileno(), self._holder.encode()
        try:
            same = os.path.samestat(os.fstat(descriptor), os.stat(self.path / ".lock"))
            return same and os.pread(descriptor, len(holder), 0) == holder
        except OSError:
            return False

    def _check_owned(self) -> None:
        if not self._is_owned():
            raise RunError(
                f"{self.path} was deleted, moved or taken by another job while this one ran, so "
                "this one writes nothing more. If it was moved, continue it where it now is."
            )

    def _read(self) -> dict[str, Any]:
        if not self.path.exists():
            return {}
        # Hidden files are ours or a launcher's.
        others = sorted(p.name for p in self.path.iterdir() if not p.name.startswith("."))
        result = read_result(self.path)
        if others and not result:
            ours = {"attempts", "config.yaml", "data.json"} <= set(others)
            raise UsageError(
                f"{self.path}/result.json is missing or damaged. Put it back, or replace it with "
                f'{{"format": {FORMAT}, "status": "failed"}} to continue from the checkpoints.'
                if ours
                else f"{self.path} holds other files, such as {others[0]}, and isn't a run "
                "folder. Choose a new or empty run.dir."
            )
        return result


def send_heartbeats(beat: Callable[[], object]) -> None:
    """Calls `beat` in a thread until the job ends, so that a follower can tell that it is alive."""
    ended = threading.Event()

    def serve() -> None:
        while not ended.wait(SECONDS_BETWEEN_HEARTBEATS):
            with suppress(Exception):  # the job's own writes report what is wrong
                beat()

    (thread := threading.Thread(target=serve, name="alive", daemon=True)).start()
    after_job(thread.join, 1.0)
    after_job(ended.set)


def read_result(folder: Path) -> dict[str, Any]:
    """Returns result.json, or an empty dict if it has none of ours."""
    file = folder / "result.json"
    return parse_result(file.read_bytes(), folder) if file.is_file() else {}


def parse_result(content: bytes, folder: Path | str) -> dict[str, Any]:
    try:
        result = json.loads(content)
    except ValueError:
        return {}
    if not (isinstance(result, dict) and isinstance(result.get("format"), int)):
        return {}
    refuse_newer(folder, result["format"], FORMAT)
    return migrate.result(result) if "status" in result else {}


def has_reached(result: dict[str, Any], step: int) -> bool:
    """Whether the run has paused at that step, or has been saved after it."""
    waits = result.get("status") in ("preempted", "pruned")
    return (result.get("checkpoint") or 0) > step or (
        waits and str(step) in result.get("pauses", {})
    )


def read_setup(folder: Path) -> tuple[Any, Any] | None:
    """Returns the config and the data record of the last attempt, unless either is missing."""
    if not all((folder / name).exists() for name in SETUP):
        return None
    try:
        config: Any = OmegaConf.to_container(OmegaConf.load(folder / "config.yaml"), resolve=True)
        record = json.loads((folder / "data.json").read_bytes())
        if not (isinstance(config, dict) and "backend" in config and "sets" in record):
            raise ValueError("it lacks keys that every run has")
    except Exception as error:
        problem = str(error).splitlines()[0]
        raise UsageError(f"config.yaml or data.json in {folder} is damaged: {problem}") from None
    return migrate.config(config), migrate.data_record(config, record)


def setup_to_continue(folder: Path, result: dict[str, Any]) -> tuple[Any, Any] | None:
    """As `read_setup`, but only a run that has nothing to continue from may be without one."""
    setup = read_setup(folder)
    trained = result.get("checkpoint") or result.get("status") == "finished"
    if setup is None and (trained or any(folder.glob("checkpoints/*/manifest.json"))):
        missing = next(folder / name for name in SETUP if not (folder / name).exists())
        raise UsageError(
            f"{missing} is missing, so this job's settings and data can't be compared with the "
            "run's. Put it back, or use a new run.dir, with run.init_from to keep the weights."
        )
    return setup


def refuse_newer(path: Path | str, found: int, known: int) -> None:
    if found > known:
        raise UsageError(
            f"{path} has format {found}, from a newer trainkeel; this one reads up to {known}. "
            "Upgrade to open it."
        )


def record_failure(folder: Path, attempt_id: str, failure: Failure) -> None:
    """For any process of the job that began that attempt: rank 0 may be the one that died."""
    if (result := read_result(folder)).get("attempt_id") == attempt_id:
        error = {"rank": failure.rank, "phase": failure.phase, "message": failure.message}
        fields = {"status": "failed", "step": failure.step or result.get("step", 0), "error": error}
        write_json(folder / "result.json", result | fields)


def mark_home(folder: Path) -> None:
    write_json(folder / HOME, {"path": str(folder), "inode": folder.stat().st_ino})


def holds_run(folder: Path, run_id: str | None) -> bool:
    with suppress(OSError, UsageError):
        return read_result(folder).get("id") == run_id
    return False


def _find_original(folder: Path, run_id: str | None) -> Path | None:
    """Returns None where the run last ran, or after a rename. Anywhere else it is a copy."""
    try:
        home = json.loads((folder / HOME).read_bytes())
        path, inode = Path(home["path"]), home["inode"]
    except (OSError, ValueError, KeyError, TypeError):
        path, inode = migrate.home(folder) or (folder, None)
    if not run_id or os.path.realpath(path) == os.path.realpath(folder):
        return None
    is_still_there = holds_run(path, run_id) and not path.samefile(folder)
    return path if is_still_there or inode not in (None, folder.stat().st_ino) else None
