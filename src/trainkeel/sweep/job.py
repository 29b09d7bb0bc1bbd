"""One job of a sweep, in whichever process Hydra's launcher gave it.

No two jobs share a folder, a URL or a file. A job's name has its swept values, for people, and then
a hash that identifies it.
"""

import json
import os
import re
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write

from trainkeel.base.errors import BAD_INPUT, FAILED, FINISHED, PREEMPTED, UsageError, describe
from trainkeel.base.files import write_json
from trainkeel.base.secrecy import filter_output
from trainkeel.cluster.placement import find_placement
from trainkeel.config.compose import quote
from trainkeel.config.job import Job
from trainkeel.config.keys import has_role
from trainkeel.config.schema import UNNAMED
from trainkeel.launch.jobs import local_path, make_job, resolved_overrides, short_hash, without_key
from trainkeel.launch.launcher import GRACE_SECONDS, handling_signals, launch
from trainkeel.run import migrate
from trainkeel.run.attempts import read_attempts
from trainkeel.run.folder import read_result
from trainkeel.sweep import launchers
from trainkeel.sweep.gpus import Gpus

POLL_SECONDS = 0.25
POLL_SECONDS_ON_SLURM = 2.0  # where many ranks share one file server
LONGEST_VALUE = 32  # in a job's name
LONGEST_LABEL = 100


@dataclass(frozen=True)
class Sweep:
    """What a sweep decides before its first job, and passes to all of them."""

    kind: str
    program: list[str]
    folder: Path
    varied: frozenset[str]  # the keys that have several values
    gpus: Gpus
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    import_path: list[str] = field(default_factory=lambda: list(sys.path))

    @property
    def mailbox(self) -> Path:
        """Files are the one channel that reaches the jobs under every launcher."""
        return self.folder / f".launch-{self.token}"

    def error_file(self, number: int) -> Path:
        return self.mailbox / f"{number}.{os.environ.get('SLURM_RESTART_COUNT', 0)}.ended"

    def stop(self) -> None:
        (self.mailbox / "stop").touch()

    def is_stopping(self) -> bool:
        return (self.mailbox / "stop").exists()


@dataclass
class Record:
    """How a job ended. It is in the mailbox for this start's summary, and in .jobs/ for reports."""

    number: int
    name: str
    overrides: list[str]
    folder: str
    status: str = "unfinished"  # or finished, skipped, paused, pruned, failed, stopped, not started
    exit_code: int = FAILED
    error: str | None = None
    metric: str | None = None
    value: float | None = None

    def note_best(self, result: dict[str, Any]) -> None:
        if best := result.get("best"):
            self.metric, self.value = best["metric"], best["value"]

    def write(self, sweep: Sweep) -> None:
        lasting = sweep.folder / ".jobs" / f"{self.name}.json"
        if self.status == "unfinished":
            lasting.unlink(missing_ok=True)  # how it last ended no longer holds
        else:
            write_json(lasting, asdict(self))
        write_json(sweep.mailbox / f"{self.number}.json", asdict(self))


def describe_job(sweep: Sweep, composed: DictConfig, number: int, subdir: str) -> Record:
    hydra = HydraConfig.get()
    with read_write(hydra):  # type: ignore[arg-type]
        hydra.job.num = number  # a launcher counts only the jobs that it is given
    values = identity(resolved_overrides(hydra.overrides.task, composed), sweep.varied, sweep.kind)
    name, folder = _name_and_folder(sweep, composed, subdir, values)
    return Record(number, name, [f"{k}={v}" for k, v in values.items()], str(folder))


def run_job(
    sweep: Sweep, places: dict[int, tuple[int, str]], pause_at: int | None, composed: DictConfig
) -> Record:
    """Never raises, since that would end the sweep.

    `places` maps the launcher's number for a job to the sweep's, and to its hydra.sweep.subdir.
    """
    filter_output()  # the launcher may have started a process for it
    if submitted := launchers.under_submitit():
        launchers.set_task_placement()
        sys.path[:] = sweep.import_path
    record = describe_job(sweep, composed, *places[HydraConfig.get().job.num])
    rank = find_placement().rank

    received: list[int] = []
    with handling_signals(launchers.submitit_signals() if submitted else (), received.append):
        try:
            job = job_in_folder(sweep, record, composed)
            with sweep.gpus.reserved(job.config, sweep.mailbox, sweep.is_stopping):
                job = replace(job, pause_at=pause_at, created=time.time())
                _run(sweep, job, record, rank, received)
        except Exception as error:
            record.status, record.error = "failed", describe(error)
            record.exit_code = BAD_INPUT if isinstance(error, UsageError) else FAILED
            print(f"Error: {record.error}", file=sys.stderr)
        if record.status in ("failed", "not started"):
            # A rank that ends before it has joined the others would leave them waiting.
            with suppress(OSError), sweep.error_file(record.number).open("a") as file:
                file.write("" if file.tell() else record.error or "")
        if rank == 0:
            record.write(sweep)
    if submitted:
        launchers.requeue_or_exit(record.exit_code, [] if sweep.is_stopping() else received, rank)
    return record


def _run(sweep: Sweep, job: Job, record: Record, rank: int, received: list[int]) -> None:
    if sweep.is_stopping():
        record.status, record.exit_code = "not started", PREEMPTED
        return
    before = _attempts_if_finished(job)
    if rank == 0:
        record.write(sweep)
    record.exit_code, record.error = _launch(sweep, job, record.number, received)
    record.status = {FINISHED: "finished", PREEMPTED: "stopped"}.get(record.exit_code, "failed")
    if rank != 0 or record.status == "failed":
        return
    if job.kind == "train":
        record.note_best(read_result(Path(record.folder)))
        if record.status == "finished" and (after := _attempts_if_finished(job)) in (None, before):
            record.status = "paused" if after is None else "skipped"
    elif record.status == "finished":
        output = json.loads(Path(job.config["output"]).expanduser().read_bytes())
        record.metric = job.config["train"]["monitor"]
        record.value = output["metrics"].get(record.metric)


def _launch(sweep: Sweep, job: Job, number: int, received: list[int]) -> tuple[int, str | None]:
    error_file = sweep.error_file(number)

    def forward_stops(done: threading.Event) -> None:
        if not received and sweep.is_stopping():
            received.append(signal.SIGTERM)
        if error_file.exists() and not done.wait(GRACE_SECONDS):
            received.append(signal.SIGKILL)

    seconds = POLL_SECONDS_ON_SLURM if "SLURM_JOB_ID" in os.environ else POLL_SECONDS
    with repeating(seconds, forward_stops):
        outcome = launch(job, received)
    if outcome.exit_code in (FINISHED, PREEMPTED):
        return outcome.exit_code, None
    reported = error_file.read_text() if error_file.exists() else ""
    error = reported or str(outcome.failure or "").removeprefix("Error: ")
    if not error and find_placement().rank == 0:
        error = "Another task ended without saying why. See the logs in .submitit/."
    return BAD_INPUT if outcome.exit_code == BAD_INPUT else FAILED, error


@contextmanager
def repeating(seconds: float, call: Callable[[threading.Event], None]) -> Iterator[None]:
    """Repeats the call in a thread, with an event that is set when the block ends."""
    done = threading.Event()

    def serve() -> None:
        while not done.wait(seconds):
            call(done)

    threading.Thread(target=serve, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _attempts_if_finished(job: Job) -> int | None:
    folder = Path(job.config["run"]["dir"])
    finished = job.kind == "train" and read_result(folder).get("status") == "finished"
    return len(read_attempts(folder)) if finished else None


def _name_and_folder(
    sweep: Sweep, composed: DictConfig, subdir: str, values: dict[str, str]
) -> tuple[str, Path]:
    parent = sweep.folder
    if sweep.kind == "train":
        with suppress(Exception):  # a bad run.dir is reported when the job is checked
            parent = Path(local_path(composed.run.dir or str(parent)))
    if subdir != ".":
        return subdir.strip("/").replace("/", "_"), parent / subdir
    former = _existing_name(migrate.former_job_identity(values), parent)
    name = former or folder_name(values, sweep.varied, parent)
    return name, parent if sweep.kind == "train" and "run.dir" in sweep.varied else parent / name


def job_in_folder(sweep: Sweep, record: Record, composed: DictConfig) -> Job:
    """Returns the job as it runs here, with the command that would continue it alone."""
    job = make_job(sweep.kind, composed, HydraConfig.get(), sweep.program)
    name, folder = record.name, Path(record.folder)
    config, command, own = job.config, [*job.command, "hydra.mode=RUN"], {}
    if job.kind == "eval":
        output = config["output"]
        written = OmegaConf.to_container(composed).get("output") or ""  # type: ignore[union-attr]
        if output and any(key != "output" and f"${{{key}}}" not in written for key in sweep.varied):
            stem, suffix = os.path.splitext(output)
            output = f"{stem}.{name}{suffix}"
        config["output"] = own["output"] = output or str(folder / "eval.json")
    else:
        config["run"]["dir"] = str(folder)
        if (url := config["run"]["remote"]) and sweep.varied != {"run.remote"}:
            config["run"]["remote"] = own["run.remote"] = f"{url.rstrip('/')}/{name}"
    for key, value in own.items():
        command = [*without_key(command, key), f"{key}={quote(value)}"]
    return replace(job, command=command, sweep=str(sweep.folder), named_dir=True)


def identity(overrides: Iterable[str], varied: Collection[str], kind: str) -> dict[str, str]:
    """The overrides that make this job the one it is, sorted by key."""
    destination = "run.dir" if kind == "train" else "output"
    values = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    return {
        key: value
        for key, value in sorted(values.items())
        if key in varied or not (key == destination or has_role(key, UNNAMED))
    }


def folder_name(values: Mapping[str, str], varied: Collection[str], parent: Path) -> str:
    """A name that needs no quotes in a shell, a URL or an override."""
    if earlier := _existing_name(values, parent):
        return earlier
    parts = [f"{_sanitized(key)}-{_sanitized(values[key])}" for key in values if key in varied]
    return ("_".join(parts)[:LONGEST_LABEL] or "job") + _suffix(values)


def _existing_name(values: Mapping[str, str], parent: Path) -> str | None:
    """The name that the job already has, which differs if another key is swept this time."""
    suffix = _suffix(values)
    earlier = [*parent.glob(f"*{suffix}"), *parent.glob(f".jobs/*{suffix}.json")]
    return earlier[0].name.removesuffix(".json") if earlier else None


def _suffix(values: Mapping[str, str]) -> str:
    return f"_{short_hash(*values.items())}"


def _sanitized(text: str) -> str:
    """Keeps the end, which is where paths differ."""
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[-LONGEST_VALUE:].strip(".-")
