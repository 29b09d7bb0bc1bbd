"""What is made once and kept: downloads, tokens, and the checksums of users' files."""

import gzip
import hashlib
import http.client
import json
import logging
import os
import shutil
import time
import urllib.request
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trainkeel.base import wire
from trainkeel.base.errors import UsageError, describe
from trainkeel.base.files import checksum, replacing, try_lock, write_atomically

log = logging.getLogger(__name__)

UNUSED_DAYS = 30  # after which an entry is evicted
TRIES = 3
SILENCE_SECONDS = 30
MOST_FILES_NAMED = 2000  # of more, only their folders are remembered

_fingerprinted: dict[str, str] = {}  # each file or folder so far, with a short checksum


def cache_dir() -> Path:
    """TRAINKEEL_CACHE, or trainkeel/ in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainkeel"
    return Path(os.environ.get("TRAINKEEL_CACHE") or default)


def remembered(examine: Callable[[Path], Any], files: Sequence[Path]) -> list[Any]:
    """Returns `examine(file)` for each file, calling it only if that file is new or has changed.

    tar and cp -p restore a file's size and modification time, but not its ctime. Results are kept
    under the function's name, so a function whose results change needs a new name.
    """
    results, folders = {}, defaultdict(list)
    for file in files:
        folders[file.absolute().parent].append(file)
    for folder, inside in folders.items():
        memo = cache_dir() / "files" / wire.digest([examine.__name__, os.fsencode(folder)])
        known, saved_at, is_stale = _read_note(memo), time.monotonic(), False
        for file in inside:
            status = file.stat()
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
            if known.get(file.name, [None])[0] != stamp:
                # A write within the same tick of the file system's clock would leave no trace.
                tick = 0.01 if status.st_ctime_ns % 10**9 else 1.0
                if abs(age := time.time() - status.st_ctime) < tick:
                    time.sleep(tick - age)
                known[file.name], is_stale = [stamp, examine(file)], True
            results[file] = known[file.name][1]
            # A start that is cut short, as on a large corpus, leaves its work to the next.
            if is_stale and (file is inside[-1] or time.monotonic() > saved_at + 10):
                with suppress(OSError):  # a read-only home costs only time
                    _write_note(memo, {k: known[k] for k in known.keys() & os.listdir(folder)})
                saved_at, is_stale = time.monotonic(), False
    return [results[file] for file in files]


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Returns a hash of the files' contents in order. A file is read again only if it changed."""
    paths = [path.absolute() for path in paths]
    names, checksums = [str(path) for path in paths], remembered(checksum, paths)
    while len(set(names)) > MOST_FILES_NAMED:
        names = [os.path.dirname(name) for name in names]
    groups = defaultdict(list)
    for name, found in zip(names, checksums, strict=True):
        groups[name].append(found)
    _fingerprinted.update({name: wire.digest(found)[:12] for name, found in groups.items()})
    return wire.digest(checksums)


def fingerprinted_files() -> tuple[Path, dict[str, str]]:
    """Returns the folder that holds all data files read so far, and their checksums by name."""
    tokens = str(cache_dir().absolute() / "tokens")  # made from files that are listed themselves
    files = {k: v for k, v in _fingerprinted.items() if not k.startswith(tokens)}
    root = os.path.commonpath([os.path.dirname(name) for name in files] or [os.sep])
    return Path(root), {os.path.relpath(name, root): files[name] for name in sorted(files)}


def forget_fingerprinted_files() -> None:
    _fingerprinted.clear()


def cached(kind: str, key: str, write: Callable[[Path], Any], files: Sequence[Path] = ()) -> Path:
    """Returns the cache's entry for `key`, which `write` makes if it is missing or damaged.

    Of the entries that were made from earlier versions of `files`, only the last is kept.
    """
    path = cache_dir() / kind / key

    def is_whole() -> bool:
        noted = _read_note(_note_of(path)).get("checksum")
        return path.exists() and [noted] == remembered(checksum, [path])

    def write_with_note(draft: Path) -> None:
        write(draft)
        origin = wire.digest([os.fsencode(file.absolute()) for file in files]) if files else key
        _write_note(_note_of(path), {"checksum": checksum(draft), "origin": origin})
        _evict(path, origin)

    return _make(path, write_with_note, is_whole)


def _evict(new: Path, origin: str) -> None:
    """A job that has a deleted entry memory-mapped goes on reading it."""

    def last_use(entry: Path) -> float:
        return max(file.stat().st_mtime for file in (entry, _note_of(entry)) if file.exists())

    with suppress(OSError, ValueError):  # another job is evicting too
        others = sorted(set(new.parent.glob("[!.]*")) - {new}, key=last_use)
        notes = {entry: _read_note(_note_of(entry), is_use=False) for entry in others}
        versions = [entry for entry in others if notes[entry].get("origin") == origin]
        others += (cache_dir() / "files").glob("[!.]*")
        unused = [entry for entry in others if last_use(entry) < time.time() - UNUSED_DAYS * 86400]
        for entry in versions[:-1] + unused:
            for file in (entry, _note_of(entry), entry.with_name(f".{entry.name}.lock")):
                file.unlink(missing_ok=True)


def _note_of(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.json")


def _read_note(path: Path, is_use: bool = True) -> dict[str, Any]:
    """A note that is missing or damaged is empty. Its modification time is that of its last use."""
    with suppress(OSError):
        if is_use:
            os.utime(path)
    with suppress(OSError, ValueError):
        digest, _, content = path.read_bytes().partition(b"\n")
        if digest == wire.digest(content).encode():
            return json.loads(content)
    return {}


def _write_note(path: Path, note: dict[str, Any]) -> None:
    content = json.dumps(note).encode()
    write_atomically(path, wire.digest(content).encode() + b"\n" + content)


def _make(path: Path, write: Callable[[Path], None], is_whole: Callable[[], bool]) -> Path:
    """Unless `path` is whole, one process calls `write` on a draft of it while the others wait."""
    if is_whole():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        while (lock := try_lock(path.with_name(f".{path.name}.lock"))) is None:
            time.sleep(0.1)
    except OSError as error:
        raise UsageError(
            f"Can't write in {path.parent} ({error.strerror}). Set TRAINKEEL_CACHE to a folder "
            "that you can write in."
        ) from None
    with lock:
        if not is_whole():
            if path.exists():
                log.info(f"{path} doesn't match its checksum, so it is made again.")
            for stale in path.parent.glob(f".{path.name}.*.tmp"):  # of a process that was killed
                stale.unlink(missing_ok=True)
            with replacing(path) as draft:
                write(draft)
    return path


def download(url: str, path: Path, sha256: str, gunzip: bool = False) -> Path:
    """Fetches `path` unless it is there and whole. Many ranks and jobs may call this at once.

    `sha256` is of the file as it is kept: with `gunzip`, after unpacking.
    """

    def write(draft: Path) -> None:
        log.info(f"Downloading {url} to {path.parent}")
        for _ in range(TRIES):
            try:
                _fetch(url, draft, gunzip)
                if _sha256(draft) == sha256:
                    return
                problem = "its checksum is wrong"
            except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
                problem = describe(error)
        raise UsageError(
            f"Couldn't download {url} in {TRIES} tries: {problem}. Run again, or get the files "
            "another way and set data.path."
        )

    return _make(path, write, lambda: path.exists() and remembered(_sha256, [path]) == [sha256])


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fetch(url: str, path: Path, gunzip: bool) -> None:
    with urllib.request.urlopen(url, timeout=SILENCE_SECONDS) as response:
        size, name = int(response.headers.get("Content-Length", 0)), url.rpartition("/")[2]
        # disable=None shows the bar only on a terminal.
        bar = tqdm.wrapattr(response, "read", size or None, desc=name, disable=None)
        with bar as body, path.open("wb") as file:
            shutil.copyfileobj(gzip.GzipFile(fileobj=body) if gunzip else body, file)
