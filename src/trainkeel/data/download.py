"""Fetching a data set's files."""

import gzip
import hashlib
import http.client
import logging
import shutil
import urllib.request
import zlib
from pathlib import Path

from tqdm import tqdm

from trainkeel.base.errors import UsageError, describe
from trainkeel.data.cache import make_once

log = logging.getLogger(__name__)

TRIES = 3
SILENCE_SECONDS = 30


def download(url: str, path: Path, sha256: str, gunzip: bool = False) -> Path:
    """Fetches `path` unless it exists. Any number of ranks and jobs may call this at once.

    `sha256` is of the file as it is kept: with `gunzip`, after unpacking.
    """

    def write(draft: Path) -> None:
        log.info(f"Downloading {url} to {path.parent}")
        for _ in range(TRIES):
            try:
                _fetch(url, draft, gunzip)
                with draft.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() == sha256:
                        return
                problem = "its checksum is wrong"
            except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
                problem = describe(error)
        raise UsageError(
            f"Couldn't download {url} in {TRIES} tries: {problem}. Run again, or get the files "
            "another way and set data.path."
        )

    return make_once(path, write)


def _fetch(url: str, path: Path, gunzip: bool) -> None:
    with urllib.request.urlopen(url, timeout=SILENCE_SECONDS) as response:
        size, name = int(response.headers.get("Content-Length", 0)), url.rpartition("/")[2]
        # disable=None shows the bar only on a terminal.
        bar = tqdm.wrapattr(response, "read", size or None, desc=name, disable=None)
        with bar as body, path.open("wb") as file:
            shutil.copyfileobj(gzip.GzipFile(fileobj=body) if gunzip else body, file)
