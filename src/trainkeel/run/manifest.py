"""A checkpoint's files: written beside training, listed with their checksums, and verified.

Orbax and DCP have no checksums of their own. The manifest is written last, so it needs no rename to
commit. Each time that a writing thread takes the GIL, the loop waits. So a store hands over whole
buffers, which are checksummed and written in large blocks with the GIL released.
"""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import xxhash

from trainkeel.base import wire
from trainkeel.base.files import checksum, sync, write_atomically
from trainkeel.run.folder import refuse_newer

FORMAT = 2  # 1 is still read. It has less in `Progress`, and torch's optimizer state by position
NAME = "manifest.json"
# A relative path to its size and checksum, and the rank that wrote it unless that is 0.
Files = dict[str, dict[str, Any]]
Written = dict[Path, dict[str, Any]]  # durable files, each with its entry in the manifest
T = TypeVar("T")
R = TypeVar("R")

# Each block is synced. With gigabytes still to be flushed, the loop's own writes would wait.
BLOCK_BYTES = 64 * 2**20
MOST_BUFFERS_A_CALL = 1024  # IOV_MAX
# A larger share of a sharded state on CPUs is written in place, while the loop waits. There, a
# copy would double the memory that sharding is meant to save.
LARGEST_SHARE_COPIED_ON_CPU = 256 * 2**20
FILES_AT_ONCE = 8  # most of them are waiting for the disk or the network
_cores = threading.Semaphore(max(1, (os.cpu_count() or 1) // 2))  # training needs the rest


class Damaged(Exception):
    pass


def write_files(files: dict[Path, Iterable[Any]]) -> Written:
    """Writes each file from flat buffers of bytes, and checksums it on the way.

    It empties `files`, so that a copy's memory is free as soon as it is written.
    """
    paths = list(files)
    for folder in {path.parent for path in paths}:
        folder.mkdir(parents=True, exist_ok=True)
    return dict(zip(paths, in_threads(lambda p: _write(p, files.pop(p)), paths), strict=True))


def _write(path: Path, pieces: Iterable[Any]) -> dict[str, Any]:
    digest, size = xxhash.xxh3_128(), 0
    with path.open("wb", buffering=0) as file:
        for block in _blocks(pieces):
            with _cores:
                for piece in block:
                    digest.update(piece)
                    size += len(piece)
                _write_all(file.fileno(), block)
            os.fsync(file)
            if hasattr(os, "posix_fadvise"):  # the next block reuses these pages of the file cache
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return {"size": size, "xxh3_128": digest.hexdigest()}


def _blocks(pieces: Iterable[Any]) -> Iterator[list[memoryview]]:
    block, size = list[memoryview](), 0
    for piece in (memoryview(each) for each in pieces):
        for start in range(0, len(piece), BLOCK_BYTES):
            if size >= BLOCK_BYTES:
                yield block
                block, size = [], 0
            block.append(piece[start : start + BLOCK_BYTES])
            size += len(block[-1])
    yield block


def _write_all(descriptor: int, buffers: list[memoryview]) -> None:
    while buffers:
        count = os.writev(descriptor, buffers[:MOST_BUFFERS_A_CALL])
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        if count:
            buffers[0] = buffers[0][count:]


def describe_files(paths: Iterable[Path]) -> Written:
    """Also makes them durable, which they must be before a manifest names them."""
    files = {}
    for path in paths:
        files[path] = {"size": path.stat().st_size, "xxh3_128": checksum(path)}
        sync(path)
    return files


def entries(folder: Path, written: Written, rank: int) -> Files:
    writer, prefix = {"rank": rank} if rank else {}, f"{folder}/"
    return {str(path).removeprefix(prefix): entry | writer for path, entry in written.items()}


def render(step: int, files: Files) -> bytes:
    body = {"format": FORMAT, "step": step, "files": dict(sorted(files.items()))}
    return json.dumps(body | {"digest": wire.digest(body)}, indent=1).encode()


def write(folder: Path, step: int, files: Files) -> None:
    write_atomically(folder / NAME, render(step, files))
    sync(folder)


def read(folder: Path, step: int) -> Files:
    return parse((folder / NAME).read_bytes(), step, folder)


def parse(content: bytes, step: int, where: Path | str) -> Files:
    try:
        body = json.loads(content)
        refuse_newer(where, body["format"], FORMAT)
        intact = body.pop("digest") == wire.digest(body)
    except (ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise Damaged(f"{NAME} is damaged")
    if body["step"] != step:
        raise Damaged(f"{NAME} belongs to step {body['step']}")
    if any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in body["files"]):
        raise Damaged(f"{NAME} names a file outside the checkpoint")
    return body["files"]


def verify(folder: Path, files: Files) -> None:
    in_threads(lambda name: verify_file(folder, name, files[name]), files)


def verify_file(folder: Path, name: str, expected: dict[str, Any]) -> None:
    if not (path := folder / name).is_file():
        raise Damaged(f"{name} is missing")
    if (size := path.stat().st_size) != expected["size"]:
        raise Damaged(f"{name} has {size} bytes, not {expected['size']}")
    if checksum(path) != expected["xxh3_128"]:
        raise Damaged(f"{name} has the wrong checksum")


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(FILES_AT_ONCE, "checkpoint") as pool:
        return list(pool.map(function, items))


def in_background(name: str, work: Callable[[], R]) -> Future[R]:
    """Uses a daemon thread, since a request to a hung disk or store can't be cancelled."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
