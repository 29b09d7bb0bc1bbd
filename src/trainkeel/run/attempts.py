"""A record of each start of a run: what ran, from which code, and where the time went."""

import json
import logging
import math
import os
import platform
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeel.base.files import write_atomically, write_json
from trainkeel.base.project import PACKAGE, find_project
from trainkeel.base.secrecy import scrub_bytes
from trainkeel.cluster.activity import Activity
from trainkeel.config.job import Job
from trainkeel.run import migrate, user_code

log = logging.getLogger(__name__)

SECONDS_BETWEEN_WRITES = 2.0


class Attempt:
    def __init__(self, folder: Path, job: Job, activity: Activity, fields: dict[str, Any]) -> None:
        earlier = read_attempts(folder)
        number = max(earlier, default=0) + 1
        self._path, self._activity = folder / "attempts" / f"{number}.json", activity
        self._written = 0.0
        self.checkpoints: list[int] = []  # each step that it has saved, even if since deleted
        checkout = PACKAGE.parents[1] if (PACKAGE.parents[1] / ".git").exists() else None
        project = find_project() or checkout or Path.cwd()
        self._record: dict[str, Any] = {
            "status": "running",
            "started": time.time() - (time.monotonic() - activity.since),
            "command": shlex.join(job.command),
            "choices": job.choices,
            "checkpoints": self.checkpoints,
            "host": platform.node(),
            "git_commit": _commit_of(project),
            "trainkeel_commit": _installed_commit() or (checkout and _commit_of(checkout)),
            "python": platform.python_version(),
            "packages": _packages(),
        }
        self._modules = 0  # how many were loaded when the code was last looked at
        self._known_code = recorded_code(earlier)
        if changed := user_code.changed_since(self._known_code):
            log.warning(
                f"The code has changed since this run's last attempt: {', '.join(changed)}. The "
                f"run goes on with the new code. Each version is in {self._path.parent}/*.code.txt."
            )
        self._record_code(changed)
        if diff := _git(project, "diff", "--no-ext-diff", "--no-color", "HEAD"):
            write_atomically(self._path.with_suffix(".diff"), scrub_bytes(diff))
        if (last := earlier.get(number - 1, {})).get("status") == "running":
            log.warning(f"Attempt {number - 1} was killed, at step {last['step']} or later.")
            write_json(self._path.with_stem(str(number - 1)), last | {"status": "killed"})
        self.update(from_step=None, code_changed=list(changed), **fields)

    def update(self, **fields: Any) -> None:
        """With no fields, writes only every few seconds."""
        if fields or time.monotonic() - self._written > SECONDS_BETWEEN_WRITES:
            if self._modules != len(sys.modules):  # some are imported late
                self._modules = len(sys.modules)
                self._record_code(user_code.sources())
            activity = self._activity
            seconds = dict(activity.seconds)
            running = time.monotonic() - activity.since
            seconds[activity.phase] = seconds.get(activity.phase, 0.0) + running
            self._record |= fields | {"step": activity.step, "seconds": seconds}
            write_json(self._path, self._record)
            self._written = time.monotonic()

    def _record_code(self, sources: dict[str, bytes]) -> None:
        """Also keeps a copy of each file that is new to the run, or has changed."""
        code = {name: user_code.checksum(content) for name, content in sources.items()}
        self._record["code"] = self._record.get("code", {}) | code
        if new := [name for name in code if self._known_code.get(name) != code[name]]:
            copies = self._path.with_suffix(".code.txt")
            before = copies.read_bytes() if copies.exists() else b""
            added = (b"==> %s <==\n%s\n" % (os.fsencode(name), sources[name]) for name in new)
            write_atomically(copies, before + scrub_bytes(b"".join(added)))
            self._known_code |= code


def read_attempts(folder: Path) -> dict[int, dict[str, Any]]:
    """Returns them by number, in order. A record that is damaged is empty."""
    paths = {int(p.stem): p for p in folder.glob("attempts/*.json") if p.stem.isdecimal()}
    return {number: parse_attempt(paths[number].read_bytes()) for number in sorted(paths)}


def parse_attempt(content: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(record := json.loads(content), dict):
            return migrate.attempt(record)
    return {}


def last_lasting_step(attempts: Iterable[dict[str, Any]], started: float) -> float:
    """Returns the last step that no attempt after that time has gone back behind."""
    later = (each.get("from_step") for each in attempts if each.get("started", 0) > started)
    return min((step for step in later if step is not None), default=math.inf)


def recorded_code(attempts: dict[int, dict[str, Any]]) -> dict[str, str]:
    """Returns the latest checksum of each of the user's files."""
    return {name: code for each in attempts.values() for name, code in each.get("code", {}).items()}


def _commit_of(checkout: Path) -> str | None:
    return _git(checkout, "rev-parse", "HEAD").decode().strip() or None


def _installed_commit() -> str | None:
    """pip notes the commit of a package that it installs from git."""
    for path in PACKAGE.parent.glob("trainkeel-*.dist-info/direct_url.json"):
        return json.loads(path.read_bytes()).get("vcs_info", {}).get("commit_id")
    return None


def _git(where: Path, *args: str) -> bytes:
    try:
        done = subprocess.run(["git", *args], cwd=where, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout if done.returncode == 0 else b""


def _packages() -> dict[str, str]:
    """Reads folder names, since importlib.metadata would parse a file for each of hundreds."""
    found: dict[str, str] = {}
    for folder in reversed(sys.path):
        with suppress(OSError):
            names = [n for n in os.listdir(folder or ".") if n.endswith(".dist-info")]
            found |= dict(n.removesuffix(".dist-info").partition("-")[::2] for n in names)
    return dict(sorted(found.items()))
