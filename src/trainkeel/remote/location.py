"""The files of one run under an fsspec URL.

An object store has no lock. So a job takes the remote over by naming itself in owner.json, and the
one before notices. A file is uploaded as a draft, and then given its name: one that is cut short
replaces nothing, and a new owner voids the last one's uploads by deleting its drafts.
"""

import errno
import glob
import json
import logging
import platform
import secrets
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainkeel.base.errors import RunError, UsageError, describe
from trainkeel.base.files import check_guards, replacing, write_atomically
from trainkeel.run import manifest
from trainkeel.run.folder import parse_result
from trainkeel.run.manifest import in_background

log = logging.getLogger(__name__)

SLOWEST_BYTES_PER_SECOND = 2**20  # a transfer gets the time that this takes, besides the timeout
DELETED_AT_ONCE = 1000  # the most that S3 takes in one request
DRAFT = ".draft-"
OWNER = "owner.json"
HEARTBEAT = ".heartbeat"


def is_refusal(error: Exception) -> bool:
    """Whether a write failed in a way that waiting won't fix: no such bucket, or no access."""
    if isinstance(error, PermissionError | FileNotFoundError):
        return True
    # gcsfs has no class for its 403.
    return isinstance(error, OSError) and (
        error.errno == errno.EROFS or str(error).startswith("Forbidden")
    )


class Location:
    def __init__(self, url: str, folder: Path = Path()) -> None:
        """`folder` is the run's, for a job that will `claim` the remote."""
        import fsspec  # here, so that runs without a remote start sooner

        self.url = url.rstrip("/")
        self.timeout: float | None = None  # seconds for each request but a download
        self._folder, self._lost_to = folder, folder / ".superseded"
        self._before = b""  # owner.json, as this job found it
        self._writer = ""  # the attempt's id, which names this job's drafts on all its ranks
        try:
            self._fs, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Can't use run.remote={url}: {error}") from None

    def is_folder(self, folder: Path) -> bool:
        return "file" in self._fs.protocol and Path(self._root).resolve() == folder.resolve()

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """For start-up, when a store that can't be reached is most likely a mistake."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise UsageError(
                    f"Can't download from {self.url} ({describe(error)}). Make room on the local "
                    "disk, or choose another run.dir."
                ) from None
            raise UsageError(
                f"Can't read run.remote={self.url} ({describe(error)}). Check the URL, and the "
                "credentials in the environment."
            ) from None

    def check_writable(self) -> None:
        """Reading doesn't show it: a bucket that isn't there looks empty."""
        name = f".probe-{secrets.token_hex(4)}"
        try:
            self.upload(name, b"")
        except Exception as error:
            if is_refusal(error):
                raise UsageError(
                    f"Can't write to run.remote={self.url} ({describe(error)}). Check that the "
                    "bucket exists, and that the credentials in the environment may write to it."
                ) from None
            return  # an outage, which the uploads will sit out
        try:
            self._call("rm_file", self._path(name))
        except Exception as error:
            log.warning(f"Can't delete from {self.url}, so it may fill up: {describe(error)}")

    def files(self, folder: str) -> list[str]:
        """Returns everything under `folder`, named from the run's root."""
        found = self._call("find", self._path(folder))
        names = [f"{folder}/{p.split(self._path(folder) + '/', 1)[-1]}" for p in found]
        return [name for name in names if not {"", ".."} & set(name.split("/"))]

    def exists(self, name: str) -> bool:
        return self._call("exists", self._path(name))

    def read(self, name: str) -> bytes | None:
        try:
            return self._call("cat_file", self._path(name))
        except FileNotFoundError:
            return None

    def result(self) -> dict[str, Any]:
        return parse_result(self.read("result.json") or b"", self.url)

    def checkpoint_files(self, step: int) -> manifest.Files:
        """Returns the manifest's entries, named from the run's root."""
        content = self.read(f"checkpoints/{step}/{manifest.NAME}") or b""
        files = manifest.parse(content, step, f"{self.url}/checkpoints/{step}")
        return {f"checkpoints/{step}/{name}": entry for name, entry in files.items()}

    def names(self, folder: str) -> list[str]:
        """Returns the files and folders directly in `folder`."""
        try:
            paths = self._call("ls", self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rsplit("/", 1)[-1] for path in paths]

    def steps(self, committed: bool = True) -> list[int]:
        """Returns them newest first. A step without its manifest is an unfinished upload."""
        names = self.names("checkpoints")
        steps = sorted((int(name) for name in names if name.isdecimal()), reverse=True)
        return [
            s for s in steps if not committed or self.exists(f"checkpoints/{s}/{manifest.NAME}")
        ]

    def download(self, name: str, target: Path) -> None:
        with replacing(target) as draft:
            self._fs.get_file(self._path(name), str(draft))

    def upload(self, name: str, source: Path | bytes) -> None:
        draft = self._path(f"{DRAFT}{self._writer}-{secrets.token_hex(6)}-{name.split('/')[-1]}")
        size = len(source) if isinstance(source, bytes) else source.stat().st_size
        self._make_folder_for(name)
        try:
            if isinstance(source, bytes):
                self._call("pipe_file", draft, source, size=size)
            else:
                self._call("put_file", str(source), draft, size=size)
            # A job that takes over after this check finds the draft, and deletes it.
            self._check_owner()
            if self._fs.async_impl:  # an object can only be copied
                self._call("cp_file", draft, self._path(name), size=size)
            else:
                return self._call("mv", draft, self._path(name))
        except TimeoutError:  # deleting would hang as well
            raise
        except Exception:
            self._discard(draft)
            raise
        self._discard(draft)

    def rename(self, name: str, new_name: str) -> None:
        self._check_owner()
        size = self._size(name) if self._fs.async_impl else 0  # an object is copied
        self._call("mv", self._path(name), self._path(new_name), size=size)

    def remove_checkpoint(self, step: int, keep_as: str | None = None) -> None:
        """The manifest goes first, so that what is left at any moment isn't a checkpoint."""
        self._check_owner()
        folder = f"checkpoints/{step}"
        batch = []
        for name in sorted(self.files(folder), key=lambda n: n != f"{folder}/{manifest.NAME}"):
            if keep_as:
                self._make_folder_for(copy := keep_as + name.removeprefix(folder))
                self._call("cp_file", self._path(name), self._path(copy), size=self._size(name))
            if name == f"{folder}/{manifest.NAME}" or glob.has_magic(self._path(name)):
                self._call("rm_file", self._path(name))  # rm would take such a name for a pattern
            else:
                batch.append(self._path(name))
        for start in range(0, len(batch), DELETED_AT_ONCE):
            self._call("rm", batch[start : start + DELETED_AT_ONCE])
        if not self._fs.async_impl and self.exists(folder):
            self._call("rm", self._path(folder), recursive=True)  # now only empty folders

    def read_owner(self) -> bytes:
        """Refuses a job that, as under cluster.restarts, would take back what it has just lost."""
        found = self.read(OWNER) or b""
        lost = self._lost_to.exists() and self._lost_to.read_bytes() == found
        if lost and self.result().get("status") == "running":
            raise UsageError(
                f"Another job took this run over at {self.url}, and may still be running: "
                f"{found.decode(errors='replace')}. If it has ended, delete {self._lost_to}."
            )
        return found

    def claim(self, before: bytes, attempt_id: str) -> None:
        """From now on, a write fails if a third job has become the owner. All ranks call it."""
        self._before, self._writer = before, attempt_id

    def send_heartbeat(self) -> None:
        """Any change of the file counts, so it needs no draft."""
        self._call("pipe_file", self._path(HEARTBEAT), secrets.token_hex(8).encode())

    def take_over(self) -> None:
        owner = {"host": platform.node(), "dir": str(self._folder), "attempt_id": self._writer}
        self.upload(OWNER, json.dumps(owner).encode())
        for name in self.names(""):
            if name.startswith(DRAFT) and not name.startswith(f"{DRAFT}{self._writer}-"):
                with suppress(FileNotFoundError, PermissionError):
                    self._call("rm_file", self._path(name))

    def _check_owner(self) -> None:
        check_guards(self._folder)
        found = self.read(OWNER) if self._writer else None
        if found and found != self._before and self._writer.encode() not in found:
            write_atomically(self._lost_to, found)
            raise RunError(
                f"another job has continued this run at {self.url}, so this one uploads "
                f"nothing more, and stops. The other is {found.decode(errors='replace')}."
            )

    def _make_folder_for(self, name: str) -> None:
        if not self._fs.async_impl:  # an object store has no folders
            self._call("makedirs", self._path(name).rsplit("/", 1)[0], exist_ok=True)

    def _discard(self, draft: str) -> None:
        with suppress(Exception):  # the next attempt deletes what is left
            self._call("rm_file", draft)

    def _call(self, method: str, *args: Any, size: int = 0, **options: Any) -> Any:
        function = getattr(self._fs, method)
        if self.timeout is None:
            return function(*args, **options)
        answer = in_background("remote request", lambda: function(*args, **options))
        seconds = self.timeout + size / SLOWEST_BYTES_PER_SECOND
        if wait([answer], seconds).not_done:
            raise TimeoutError(f"the store didn't answer within {seconds:.0f} s")
        return answer.result()

    def _size(self, name: str) -> int:
        return self._call("size", self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"
