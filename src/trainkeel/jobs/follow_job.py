"""eval.py follow=true: scores each checkpoint of a job that is still training, oldest first.

The job never waits for a follower. So a checkpoint is first linked or downloaded into the
follower's own folder, where the job's pruning can't take it away while it is being read.
"""

import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trainkeel.base import wire
from trainkeel.base.errors import RunError, Stopped, UsageError, listed
from trainkeel.base.files import guard, is_locked, to_json, try_lock, write_atomically, write_json
from trainkeel.base.undo import after_job
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.cluster.peers import CollectiveError
from trainkeel.config.keys import differences, has_role
from trainkeel.config.schema import MOVABLE, EvalConfig
from trainkeel.engine.evaluation import Scores, identity
from trainkeel.engine.parts import Parts
from trainkeel.loggers import RunInfo
from trainkeel.loggers.console import number
from trainkeel.remote.checkpoints import FetchingCheckpoints
from trainkeel.remote.location import HEARTBEAT, Location
from trainkeel.run import frozen
from trainkeel.run.attempts import last_lasting_step, parse_attempt
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import FOLLOW_RECORD, SETUP, read_result, read_setup

log = logging.getLogger(__name__)
T = TypeVar("T")

SECONDS_TO_BEGIN = 3600.0  # the job may be in a queue
SECONDS_TO_RETURN = 60.0  # several heartbeats, or a restart
SHORTEST_PAUSE, LONGEST_PAUSE = 0.2, 10.0  # between two looks at the run
RETRY_PAUSES = (1, 2, 4, 8, 15, 30)


class Followed(Location):
    """Where the job keeps its run: the remote if there is one, or else its own folder."""

    def __init__(self, folder: Path, url: str | None, timeout: float | None) -> None:
        super().__init__(url or str(folder))
        self.folder, self.is_remote = folder, bool(url)
        self.patience = timeout or SECONDS_TO_RETURN
        self._deadline = time.monotonic() + (timeout or SECONDS_TO_BEGIN)
        self._sign: Any = [None, None]

    def is_held(self) -> bool:
        return bool(is_locked(self.folder / ".lock"))

    def is_gone(self, *records: Any) -> bool:
        """Whether for too long no job has held the lock, sent a heartbeat or changed `records`."""
        touched = None
        with suppress(OSError):
            touched = (self.folder / ".lock").stat().st_mtime_ns
        sign = [touched, self.read(HEARTBEAT), *records]
        if sign != self._sign or self.is_held():
            self._sign, self._deadline = sign, time.monotonic() + self.patience
        return time.monotonic() > self._deadline

    def attempts(self) -> list[dict[str, Any]]:
        """Returns those that have chosen their first step."""
        names = (name for name in self.names("attempts") if name.removesuffix(".json").isdecimal())
        records = (parse_attempt(self.read(f"attempts/{name}") or b"") for name in sorted(names))
        return [record for record in records if record.get("from_step") is not None]

    def download(self, name: str, target: Path) -> None:
        if not self.is_remote:
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # where links aren't allowed, the file is copied
                return os.link(self.folder / name, target)
        super().download(name, target)

    def refresh_copy(self) -> None:
        """Brings a fetched folder up to date, for its report. A job's own folder is left alone."""
        if self.is_remote and not (self.is_held() or (self.folder / "attempts").exists()):
            for name in filter(self.exists, ("result.json", *SETUP, "metrics.jsonl")):
                self.download(name, self.folder / name)


def await_run(folder: Path, url: str | None, timeout: float | None) -> None:
    """Returns once the job has written its config, which the evaluation starts from."""
    with (job := Followed(folder, url, timeout)).reaching():
        is_foreign = not url and any(folder.glob("[!.]*")) and not job.exists("result.json")
        if is_foreign or job.exists("config.yaml"):
            return
        print(f"{job.url} holds no run yet. Waiting for a job to begin one.", file=sys.stderr)
        while not job.exists("config.yaml"):
            if job.is_gone():
                raise UsageError(f"No run has begun in {job.url}. Check it, and follow_timeout.")
            time.sleep(LONGEST_PAUSE / 10 if url else SHORTEST_PAUSE)


class Follower:
    """All ranks make each call. Rank 0 alone looks at the run, and writes."""

    def __init__(self, parts: Parts, saved: dict[str, Any], sets: dict[str, Any]) -> None:
        """`saved` is the run's own config, and `sets` identifies the data."""
        session, config = parts.session, parts.config
        assert isinstance(config, EvalConfig)
        self.parts, self.session, self.config, self.peers = parts, session, config, parts.peers
        self.job = Followed(session.path, config.run.remote, config.follow_timeout)
        self._settings = _scored_settings(saved)
        key = wire.digest([identity(session.job.config), sets, config.evaluator.max_examples])
        key = rank_zero_call(self.peers, "naming the follower", lambda: key[:8])
        self.folder = session.path / f"follow-{key}"  # so scores of other settings aren't mixed in
        if not (checkpoints := parts.checkpoints(self.folder)):
            raise UsageError("This run has checkpointer=none, so there is nothing to follow.")
        self.copies = checkpoints
        self.run_id, rows, self.attempt = rank_zero_call(self.peers, "the scores", self._claim)
        self.scores: dict[int, dict[str, Any]] = dict(rows)
        self.missed: set[int] = set()

    def follow(self, score: Callable[[Checkpoints, int], Scores]) -> str:
        """Returns "finished" or "preempted", as the job ended or this one was stopped."""
        log.info(
            f"Following {self.job.url} until its job has finished, or has shown no sign of life "
            f"for {self.job.patience:g} s. The scores go to {self.folder}."
        )
        self._start_trackers()
        own_status = "failed"
        try:
            result, own_status = self._score_all(score), "finished"
        except Stopped:
            own_status = "preempted"
            return own_status
        finally:
            self.session.activity.enter("log", self.session.activity.long_grace)
            self.writer.close(own_status)
        self._drop_copies()
        missed = listed([str(step) for step in sorted(self.missed)], 20) or "none"
        log.info(f"Checkpoints scored: {len(self.scores)}. Missed: {missed}.")
        if (status := result["status"]) in ("running", "failed"):
            cause = result.get("error", {}).get("message", "it was killed, or can't be reached")
            raise RunError(f"the job that was followed has died: {cause}")
        log.info(f"The job's status is {status}, at step {result['step']}.")
        return "preempted" if status == "preempted" else "finished"

    def _score_all(self, score: Callable[[Checkpoints, int], Scores]) -> dict[str, Any]:
        """Returns the job's last result.json."""
        while True:
            began = time.monotonic()
            has_ended, result, attempts, steps = self._retry(
                partial(rank_zero_call, self.peers, "reading the run", self._look)
            )
            self._check_run(result, attempts)
            newest = math.inf if has_ended else max(steps, default=0)  # later ones may be uploading
            for each in attempts:
                last = min(last_lasting_step(attempts, each["started"]), newest)
                for step in sorted({*each["checkpoints"]} - {*steps, *self.scores, *self.missed}):
                    if step <= last:
                        self._miss(step, "was gone before its turn came")
            seconds = time.monotonic() - began
            if waiting := {*steps} - {*self.scores, *self.missed}:
                self._score(min(waiting), score)
            elif has_ended:
                rank_zero_call(self.peers, "fetching the curves", self.job.refresh_copy)
                return result
            else:
                self._pause(min(max(SHORTEST_PAUSE, 10 * seconds), LONGEST_PAUSE))

    def _look(self) -> list[Any]:
        """The checkpoints are listed last, so a job that has ended has no others."""
        is_held, result, attempts = self.job.is_held(), self.job.result(), self.job.attempts()
        is_done = result.get("status") in ("finished", "pruned") and not is_held
        has_ended = is_done or self.job.is_gone(result, attempts)
        known = {"started": 0, "from_step": 0, "checkpoints": []}
        attempts = [{key: each.get(key, known[key]) for key in known} for each in attempts]
        return [has_ended, result, attempts, self.job.steps()]

    def _check_run(self, result: dict[str, Any], attempts: list[dict[str, Any]]) -> None:
        """Drops the scores of steps that a new attempt makes again."""
        if result.get("id") != self.run_id:
            raise RunError(f"{self.job.url} no longer holds the run that was followed")
        last = last_lasting_step(attempts, self.attempt)
        self.missed = {step for step in self.missed if step <= last}
        latest = max((each["started"] for each in attempts), default=0)
        if latest <= self.attempt:
            return
        kept = {step: row for step, row in self.scores.items() if step <= last}
        went_back, self.scores, self.attempt = kept != self.scores, kept, latest
        self._drop_copies()
        self._write()
        if went_back:
            log.info(f"The run has gone back to step {last}, so later scores are dropped.")
            self.writer.close("preempted")
            self._start_trackers()

    def _score(self, step: int, score: Callable[[Checkpoints, int], Scores]) -> None:
        def fetch() -> tuple[Checkpoints, str | None]:
            rank_zero_call(self.peers, "fetching the curves", self.job.refresh_copy)
            new = partial(FetchingCheckpoints, self.copies, self.job, self.peers.rank == 0)
            copies = collective_call(self.peers, "listing checkpoints", new)
            return copies, copies.damage(step)

        copies, problem = self._retry(fetch)
        if problem:
            kept = step in rank_zero_call(self.peers, "listing checkpoints", self.job.steps)
            self._miss(step, f"is damaged ({problem})" if kept else "was deleted as it was read")
            self._drop_copies()
            return
        if changed := rank_zero_call(self.peers, "reading the run", self._changed_settings):
            raise RunError(
                f"the run has gone on with another {listed(changed)}. Start this command again, "
                "and it scores under the new settings"
            )
        self.session.activity.step = step
        scores = score(copies, step)
        self.scores[step] = scores.metrics
        self._write()
        self.writer.write(step, scores.metrics | scores.summaries)
        shown = {k: number(v) for k, v in scores.metrics.items() if not k.endswith("/examples")}
        log.info("  ".join([f"step {step}", *map(" ".join, shown.items())]))
        self._drop_copies(but_for=step)

    def _changed_settings(self) -> list[str]:
        setup = read_setup(self.session.path)
        return list(differences(self._settings, _scored_settings(setup[0]))) if setup else []

    def _miss(self, step: int, reason: str) -> None:
        self.missed.add(step)
        if self.peers.rank == 0:
            log.warning(f"Checkpoint {step} {reason}, and has no score.")

    def _retry(self, call: Callable[[], T]) -> T:
        """Sits out a short outage. The watchdog allows as long as for a start."""
        for seconds in RETRY_PAUSES:
            self._pause(0)
            try:
                return call()
            except CollectiveError as error:
                log.warning(f"{error}. Trying again in {seconds} s.")
                self._pause(seconds)
        return call()

    def _pause(self, seconds: float) -> None:
        self.session.activity.enter("read", self.session.activity.long_grace)
        if self.peers.fold("stop", self.session.stop.wait(seconds), bool.__or__):
            raise Stopped

    def _claim(self) -> list[Any]:
        """Locks the folder. Returns the run's id, the scores so far, and the attempt they fit."""
        try:
            self.folder.mkdir(exist_ok=True)
            self._lock = try_lock(self.folder / ".lock")
        except OSError as error:
            raise UsageError(
                f"Can't write in {self.session.path}: {error.strerror}. Give it as run.remote "
                "instead, with a new folder as run.dir."
            ) from None
        if not self._lock:
            raise UsageError(f"Another job with these settings is already writing {self.folder}.")
        after_job(self._lock.close)
        guard(self.folder, self._check_folder)
        self._drop_copies()
        record = self.folder / FOLLOW_RECORD
        attempt = parse_attempt(record.read_bytes()).get("attempt", 0) if record.exists() else 0
        rows = RunInfo(self.folder, "", step=sys.maxsize).earlier_rows()
        return [read_result(self.session.path).get("id"), list(rows), attempt]

    def _check_folder(self) -> None:
        if not (self.folder / ".lock").exists():
            raise RunError(f"{self.folder} was deleted or moved while this job ran")

    def _start_trackers(self) -> None:
        """They get a folder and a run of their own, since a tracker takes each step only once."""
        session, last = self.session, max(self.scores, default=0)
        self.writer = self.parts.writer()
        self.writer.file = None  # `_write` keeps metrics.jsonl
        name, group = f"{self.run_id}-{self.folder.name}", str(session.path)
        self.writer.start(RunInfo(self.folder, name, last, session.job.config, group))
        self._write()

    def _write(self) -> None:
        """The record comes second, so that no score passes for one of a later attempt."""
        if self.peers.rank > 0:
            return
        rows = [to_json({"step": step, **self.scores[step]}) + "\n" for step in sorted(self.scores)]
        write_atomically(self.folder / "metrics.jsonl", "".join(rows).encode())
        record = {"command": self.session.job.command, "attempt": self.attempt}
        write_json(self.folder / FOLLOW_RECORD, record)
        if self.config.output and (step := max(self.scores, default=None)) is not None:
            result = {"step": step, "metrics": self.scores[step]}
            write_json(Path(self.config.output).expanduser(), result)

    def _drop_copies(self, but_for: int | None = None) -> None:
        """Keeps the frozen arrays of one step, which the next is likely to need too."""
        if self.peers.rank > 0:
            return
        files = self.folder.glob(f"checkpoints/{but_for}/{frozen.NAME}")
        kept = {step for file in files for step in frozen.parse(0, file.read_bytes()).holders}
        for step in {*self.copies.steps(committed=False)} - kept:
            shutil.rmtree(self.copies.path(step))


def _scored_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in identity(config).items() if not has_role(key, MOVABLE)}
