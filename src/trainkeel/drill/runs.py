"""A run in the scratch folder: starting its attempts, and reading what they leave."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from trainkeel.base import faults, trace
from trainkeel.base.errors import BAD_INPUT, FINISHED, UsageError
from trainkeel.drill.plan import Plan
from trainkeel.launch.launcher import LAUNCH
from trainkeel.run.checkpoints import committed_steps
from trainkeel.run.compare import Trace, read_lines, read_trace
from trainkeel.run.folder import read_result


@dataclass(frozen=True)
class Verdict:
    trial: str
    status: Literal["pass", "fail", "skip"]
    detail: str  # what was seen
    cause: str = ""  # of a failure: the likely cause, and the mend


class Skipped(Exception):
    """The config rules the trial out."""


class Failed(Exception):
    def __init__(self, detail: str, cause: str = "") -> None:
        super().__init__(detail)
        self.detail, self.cause = detail, cause

    def verdict(self, trial: str) -> Verdict:
        return Verdict(trial, "fail", self.detail, self.cause)


@dataclass
class Attempt:
    folder: Path  # holds its trace and its output
    process: subprocess.Popen
    limit: float | None  # seconds
    started: float = field(default_factory=time.monotonic)
    seconds: float = 0.0

    @property
    def code(self) -> int | None:
        return self.process.poll()

    @property
    def fault_fired(self) -> bool:
        return (self.folder / "fired").exists()

    def ended_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.seconds = time.monotonic() - self.started
        if self.code is None and self.limit and self.seconds > self.limit:
            raise Failed(f"it hung: still running after {self.limit:.0f} s", self.last_words())
        return self.code is not None

    def wait(self) -> None:
        while not self.ended_within(1.0):
            pass

    def trace(self) -> Trace:
        return read_trace(self.folder)

    def output(self) -> str:
        return (self.folder / "output.txt").read_text(errors="replace").strip()

    def refusal(self) -> str:
        """The message, where the code is BAD_INPUT."""
        return self.output().rpartition("Error: ")[2]

    def last_words(self) -> str:
        return "\n".join(["Its last output:", *self.output().splitlines()[-12:]])

    def expect(self, code: int) -> None:
        if self.code != code:
            raise Failed(f"the exit code was {self.code}, not {code}", self.last_words())


class Run:
    def __init__(self, folder: Path, plan: Plan, limit: float | None = None) -> None:
        self.folder, self.path, self.plan, self._limit = folder, folder / "run", plan, limit
        self.attempts: list[Attempt] = []
        self.traced = True

    @contextmanager
    def started(self, fault: faults.Fault | None = None, **cluster: Any) -> Iterator[Attempt]:
        folder = self.folder / f"attempt{len(self.attempts) + 1}"
        folder.mkdir(parents=True)
        env = os.environ | self.plan.environment() | {trace.VARIABLE: str(folder) * self.traced}
        env |= self.plan.job_in(self.path, **cluster).environment()
        env.pop(faults.VARIABLE, None)
        if fault:
            env |= replace(fault, marker=str(folder / "fired")).environment()
        with (folder / "output.txt").open("wb") as out:
            process = subprocess.Popen(
                LAUNCH, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out, process_group=0
            )
        self.attempts.append(Attempt(folder, process, self._limit))
        try:
            yield self.attempts[-1]
        finally:
            process.kill()  # its workers die with it
            process.wait()

    def train(self, fault: faults.Fault | None = None, **cluster: Any) -> Attempt:
        with self.started(fault, **cluster) as attempt:
            attempt.wait()
        return attempt

    def result(self) -> dict[str, Any]:
        return read_result(self.path)

    def evaluated(self) -> bool:
        return bool(self.result()["metrics"])

    def from_step(self) -> int | None:
        """Where the latest attempt started, by its own record."""
        record = self.path / "attempts" / f"{len(self.attempts)}.json"
        return json.loads(record.read_bytes())["from_step"] if record.exists() else None

    def checkpoints(self) -> list[int]:
        """The committed ones, oldest first."""
        return committed_steps(self.path)[::-1]

    def curves(self) -> list[tuple[tuple[int, str], Any]]:
        rows = read_lines(self.path / "metrics.jsonl")
        pairs = [((row["step"], key), value) for row in rows for key, value in row.items()]
        return [pair for pair in pairs if pair[0][1].split("/")[0] not in ("step", "perf")]

    def discard(self) -> None:
        shutil.rmtree(self.folder)


class Runs:
    """Makes runs, and keeps an undisturbed one of each plan to compare the others with."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._made = scratch, 0
        self._references: dict[Plan, Run] = {}
        self._broken: dict[Plan, Failed] = {}

    def new(self, name: str, plan: Plan) -> Run:
        self._made += 1
        known = self._references.get(plan)
        limit = 120 + 10 * known.attempts[0].seconds if known else None
        return Run(self._scratch / f"{self._made}-{name}", plan, limit)

    def reference(self, plan: Plan) -> Run:
        if plan in self._broken:
            raise self._broken[plan]
        if plan not in self._references:
            run = self.new("reference", plan)
            attempt = run.train()
            if attempt.code == BAD_INPUT:
                raise UsageError(attempt.refusal())
            if attempt.code != FINISHED:
                where = f" in {plan.processes} processes" if plan.processes > 1 else ""
                self._broken[plan] = Failed(f"it fails{where} with no fault", attempt.last_words())
                raise self._broken[plan]
            if (reached := run.result()["step"]) < plan.steps:
                raise UsageError(
                    f"The run ends at step {reached}, and the drill needs {plan.steps}. Give it "
                    "more data, or keep its hooks from stopping so early."
                )
            shutil.rmtree(run.path / "checkpoints")
            self._references[plan] = run
        return self._references[plan]
