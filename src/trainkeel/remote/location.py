"""The files of one run under an fsspec URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError, describe
from trainkeel.base.files import replacing
from trainkeel.run import manifest
from trainkeel.run.folder import parse_result


class Location:
    def __init__(self, url: str) -> None:
        import fsspec  # here, so that runs without a remote start sooner

        self.url = url.rstrip("/")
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
            raise UsageError(
                f"Can't read run.remote={self.url} ({describe(error)}). Check the URL, and the "
                "credentials in the environment."
            ) from None

    def is_folder(self, folder: Path) -> bool:
        return "file" in self._fs.protocol and Path(self._root).resolve() == folder.resolve()

    def files(self, folder: str) -> list[str]:
        """Everything under `folder`, named from the run's root."""
        found = self._fs.find(self._path(folder))
        names = [f"{folder}/{p.split(self._path(folder) + '/', 1)[-1]}" for p in found]
        return [name for name in names if not {"", ".."} & set(name.split("/"))]

    def exists(self, name: str) -> bool:
        return self._fs.exists(self._path(name))

    def read(self, name: str) -> bytes | None:
        try:
            return self._fs.cat_file(self._path(name))
        except FileNotFoundError:
            return None

    def result(self) -> dict[str, Any]:
        return parse_result(self.read("result.json") or b"", self.url)

    def names(self, folder: str) -> list[str]:
        """The files and folders directly in `folder`."""
        try:
            paths = self._fs.ls(self._path(folder), detail=False)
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
        path = draft = self._path(name)
        if not self._fs.async_impl:  # an object appears whole, but a file on a disk doesn't
            self._fs.makedirs(path.rsplit("/", 1)[0], exist_ok=True)
            draft = f"{path}.tmp"
        if isinstance(source, bytes):
            self._fs.pipe_file(draft, source)
        else:
            self._fs.put_file(str(source), draft)
        if draft != path:
            self._fs.mv(draft, path)

    def remove_checkpoint(self, step: int, keep_as: str | None = None) -> None:
        """The manifest goes first, so that what is left at any moment isn't a checkpoint."""
        folder = f"checkpoints/{step}"
        for name in sorted(self.files(folder), key=lambda n: n != f"{folder}/{manifest.NAME}"):
            if keep_as:
                copy = self._path(keep_as + name.removeprefix(folder))
                if not self._fs.async_impl:
                    self._fs.makedirs(copy.rsplit("/", 1)[0], exist_ok=True)
                self._fs.cp_file(self._path(name), copy)
            self._fs.rm_file(self._path(name))
        if not self._fs.async_impl and self.exists(folder):
            self._fs.rm(self._path(folder), recursive=True)  # now only empty folders

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"
