"""One thread a rank, which uploads beside training and retries through an outage."""

import json
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from trainkeel.base.errors import RunError, describe
from trainkeel.base.files import check_guards, to_json, write_atomically
from trainkeel.base.undo import after_job
from trainkeel.remote.location import Location, is_refusal
from trainkeel.run.manifest import in_background

log = logging.getLogger(__name__)
T = TypeVar("T")

SECONDS_BETWEEN_PUSHES = 2.0
LONGEST_PAUSE = 30.0
# With result.json, the exports and the logs, these are all of a run but its checkpoints.
FILES = ("data.json", "config.yaml", "metrics.jsonl")
FOLDERS = ("evals", "attempts", "exports")


class RecordSync:
    """Uploads this rank's records that have changed."""

    def __init__(self, remote: Location, folder: Path, rank: int) -> None:
        self._remote, self._folder, self._rank = remote, folder, rank
        self._log = f"logs/rank{rank}.log"
        self._sent: dict[str, Any] = {}
        self.checkpoint: int | None = None  # the newest that the remote has

    def fetch_log(self) -> None:
        """Joins the remote's log with this disk's, since each may have lines of its own."""
        path = self._folder / self._log
        ours, theirs = path.read_bytes() if path.exists() else b"", self._remote.read(self._log)
        if theirs and not ours.startswith(theirs):
            pairs = zip(ours.splitlines(True), theirs.splitlines(True), strict=False)
            shared = sum(len(line) for line, _ in takewhile(lambda p: p[0] == p[1], pairs))
            write_atomically(path, theirs + ours[shared:])

    def push(self, **result_fields: Any) -> None:
        with suppress(FileNotFoundError):  # a repeated evaluation's folder may go meanwhile
            return self._push(**result_fields)
        return self._push(**result_fields)

    def _push(self, **result_fields: Any) -> None:
        check_guards(self._folder)
        if self._rank == 0 and not self._sent:
            self._push_result()  # first of all, since it marks the place as this run's
        paths = [self._folder / self._log]
        if self._rank == 0:
            self._retire_exports()
            paths += (self._folder / "attempts").glob("[!.]*")  # they say whose the rest is
            paths += [self._folder / name for name in FILES]
            paths += self._folder.glob("[!.]*.safetensors")
            paths += (self._folder / "evals").rglob("[!.]*")
            paths += (self._folder / "exports").rglob("[!.]*")
        stamps = {p: ((s := p.stat()).st_size, s.st_mtime_ns) for p in paths if p.is_file()}
        changed = [p for p, stamp in stamps.items() if self._sent.get(str(p)) != stamp]
        # An evaluation's progress points into its predictions: it is read first and sent last.
        pointers = {p: p.read_bytes() for p in changed if p.name == "progress.msgpack"}
        for path in sorted(changed, key=lambda p: p in pointers):
            grows = path.suffix in (".jsonl", ".log")
            content = pointers.get(path) or (path.read_bytes() if grows else path)
            self._remote.upload(path.relative_to(self._folder).as_posix(), content)
            self._sent[str(path)] = stamps[path]
        if self._rank == 0:
            self._push_result(**result_fields)

    def _retire_exports(self) -> None:
        for stale in self._folder.glob("*.safetensors.stale"):
            if not stale.with_suffix("").exists() and str(stale) not in self._sent:
                if self._remote.exists(stale.stem):
                    self._remote.rename(stale.stem, stale.name)
                self._sent[str(stale)] = True

    def _push_result(self, **fields: Any) -> None:
        result = json.loads((self._folder / "result.json").read_bytes())
        result |= {"checkpoint": self.checkpoint, **fields}
        if result != self._sent.get("result"):
            self._remote.upload("result.json", (to_json(result, indent=2) + "\n").encode())
            self._sent["result"] = result


class Uploader:
    def __init__(self, url: str, records: RecordSync, patience: float) -> None:
        """`patience` is how long a refusal is retried, and `flush` waits through an outage."""
        self.records = records
        self._url, self._patience = url, patience
        self._work: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._failing: tuple[float, Exception] | None = None  # since when, and how
        self._error: Exception | None = None
        self._tidying: list[futures.Future[None]] = []  # the latest, if any
        self._abandoned = threading.Event()

    def start(self) -> None:
        """Begins with what has been submitted so far, and then the records."""
        self.submit(self.records.push)
        in_background("upload", self._serve)
        after_job(self._work.put, self._abandoned.wait)  # to wake the thread
        after_job(self._abandoned.set)

    def submit(self, work: Callable[[], object], retried: bool = True) -> None:
        """Work that other ranks take part in can't be repeated whole, and retries its own parts."""
        self._work.put(partial(self.retry, work) if retried else work)

    def check(self) -> None:
        """Raises if the job has lost the right to upload."""
        if isinstance(self._error, RunError):
            raise self._error

    def tidy(self, what: str, work: Callable[[], object]) -> None:
        """Tries `work` once, after earlier such work, in a thread that no upload waits for."""
        earlier = self._tidying

        def attempt() -> None:
            futures.wait(earlier)
            try:
                work()
            except Exception as error:
                log.warning(f"Can't {what} on {self._url}: {describe(error)}")

        self._tidying = [in_background("tidy", attempt)]

    def finish(self, **result_fields: Any) -> None:
        """Returns once all that was submitted, and the records, are on the remote."""
        self.submit(partial(self.records.push, **result_fields))
        self.flush(then_stop=True)
        futures.wait(self._tidying, self._patience)

    def flush(self, then_stop: bool = False) -> None:
        """Waits for all that has been submitted."""
        done, began = threading.Event(), time.monotonic()
        self._work.put(done.set)
        if then_stop:  # so that nothing is pushed over the final result
            self._work.put(self._abandoned.wait)
        while not done.wait(0.05):
            if self._error:
                raise self._error
            failing = self._failing
            if failing and time.monotonic() - max(failing[0], began) > self._patience:
                raise RunError(
                    f"the last upload to {self._url} kept failing for {self._patience:g} s "
                    f"(run.remote_timeout): {describe(failing[1])}. The local folder is whole: "
                    "run the same command again to finish."
                )

    def retry(self, call: Callable[[], T]) -> T:
        pause, refused_since = 0.25, None
        while True:
            try:
                result = call()
            except RunError:  # the folder or the remote is no longer this job's
                raise
            except Exception as error:
                # Not at once, since credentials that have expired may be about to be renewed.
                refused_since = (refused_since or time.monotonic()) if is_refusal(error) else None
                if refused_since and time.monotonic() - refused_since > self._patience:
                    raise RunError(
                        f"{self._url} has refused uploads for {self._patience:g} s "
                        f"(run.remote_timeout): {describe(error)}. Check the bucket and the "
                        "credentials, and run the same command again."
                    ) from None
                if not self._failing:
                    log.warning(f"Can't upload to {self._url}, so retrying: {describe(error)}")
                self._failing = (self._failing[0] if self._failing else time.monotonic(), error)
                if self._abandoned.wait(pause):
                    raise
                pause = min(2 * pause, LONGEST_PAUSE)
                continue
            if self._failing:
                log.info(f"Uploading to {self._url} works again.")
                self._failing = None
            return result

    def _serve(self) -> None:
        pause = SECONDS_BETWEEN_PUSHES
        try:
            while not self._abandoned.is_set():
                try:
                    work = self._work.get(timeout=pause)
                except queue.Empty:
                    began = time.monotonic()
                    self.retry(self.records.push)
                    spent = time.monotonic() - began
                    pause = min(max(SECONDS_BETWEEN_PUSHES, 10 * spent), 10 * LONGEST_PAUSE)
                else:
                    work()
        except Exception as error:
            self._error = error
            log.warning(f"Uploading to {self._url} has stopped: {describe(error)}")
