"""The files of one run under an fsspec URL.

A file is uploaded under a draft's name, and then given its own. So one that is cut short replaces
nothing, and a job that takes the remote over can void the last job's uploads by deleting drafts.
"""

import errno
import glob
import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError, describe
from trainkeel.base.files import replacing
from trainkeel.run import manifest
from trainkeel.run.folder import parse_result

log = logging.getLogger(__name__)

TRANSFERS = 8  # files in flight
SLOWEST_BYTES_PER_SECOND = 2**20  # a transfer gets the time that this takes, besides the timeout
DELETED_AT_ONCE = 1000  # the most that S3 takes in one request
DRAFT = ".draft-"


def is_refusal(error: Exception) -> bool:
    """Whether a write failed in a way that waiting won't fix: no such bucket, or no access."""
    if isinstance(error, PermissionError | FileNotFoundError):
        return True
    # gcsfs has no class for its 403.
    return isinstance(error, OSError) and (
        error.errno == errno.EROFS or str(error).startswith("Forbidden")
    )


class Location:
    def __init__(self, url: str) -> None:
        import fsspec  # here, so that runs without a remote start sooner

        self.url = url.rstrip("/")
        self.timeout: float | None = None  # seconds for each request but a download
        self.before_writing: Callable[[], None] = lambda: None
        self.writer = ""  # names this job's drafts, on all its ranks
        try:
            self._fs, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Can't use run.remote={url}: {error}") from None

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

    def is_folder(self, folder: Path) -> bool:
        return "file" in self._fs.protocol and Path(self._root).resolve() == folder.resolve()

    def files(self, folder: str) -> list[str]:
        """Everything under `folder`, named from the run's root."""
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

    def names(self, folder: str) -> list[str]:
        """The files and folders directly in `folder`."""
        try:
            paths = self._call("ls", self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rsplit("/", 1)[-1] for path in paths]

    def steps(self, committed: bool = True) -> list[int]:
        """Newest first. A step without its manifest is an upload that never finished."""
        names = self.names("checkpoints")
        steps = sorted((int(name) for name in names if name.isdecimal()), reverse=True)
        return [
            s for s in steps if not committed or self.exists(f"checkpoints/{s}/{manifest.NAME}")
        ]

    def download(self, name: str, target: Path) -> None:
        with replacing(target) as draft:
            self._fs.get_file(self._path(name), str(draft))

    def upload(self, name: str, source: Path | bytes) -> None:
        draft = self._path(f"{DRAFT}{self.writer}-{secrets.token_hex(6)}-{name.split('/')[-1]}")
        size = len(source) if isinstance(source, bytes) else source.stat().st_size
        self._make_folder_for(name)
        try:
            if isinstance(source, bytes):
                self._call("pipe_file", draft, source, size=size)
            else:
                self._call("put_file", str(source), draft, size=size)
            # A job that takes over after this check finds the draft, and deletes it.
            self.before_writing()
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

    def void_other_uploads(self) -> None:
        """Deletes the drafts of other jobs, so that no write which they have begun can land."""
        for name in self.names(""):
            if name.startswith(DRAFT) and not name.startswith(f"{DRAFT}{self.writer}-"):
                with suppress(FileNotFoundError, PermissionError):
                    self._call("rm_file", self._path(name))

    def rename(self, name: str, new_name: str) -> None:
        self.before_writing()
        size = self._size(name) if self._fs.async_impl else 0  # an object is copied
        self._call("mv", self._path(name), self._path(new_name), size=size)

    def remove_checkpoint(self, step: int, keep_as: str | None = None) -> None:
        """The manifest goes first, so that what is left at any moment isn't a checkpoint."""
        self.before_writing()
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

    def _make_folder_for(self, name: str) -> None:
        if not self._fs.async_impl:  # an object store has no folders
            self._call("makedirs", self._path(name).rsplit("/", 1)[0], exist_ok=True)

    def _discard(self, draft: str) -> None:
        with suppress(Exception):  # the next attempt deletes what is left
            self._call("rm_file", draft)

    def _call(self, method: str, *args: Any, size: int = 0, **options: Any) -> Any:
        """A request on a hung mount can't be cancelled, so its thread is left behind."""
        function = getattr(self._fs, method)
        if self.timeout is None:
            return function(*args, **options)
        answer: Future[Any] = Future()

        def ask() -> None:
            try:
                answer.set_result(function(*args, **options))
            except BaseException as error:
                answer.set_exception(error)

        thread = threading.Thread(target=ask, name="remote request", daemon=True)
        thread.start()
        thread.join(seconds := self.timeout + size / SLOWEST_BYTES_PER_SECOND)
        if not answer.done():
            raise TimeoutError(f"the store didn't answer within {seconds:.0f} s")
        return answer.result()

    def _size(self, name: str) -> int:
        return self._call("size", self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"
