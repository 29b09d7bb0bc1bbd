"""The drill's runs: the user's config made short and harmless, and the attempts that it gets."""

import copy
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from hydra.core.hydra_config import HydraConfig

from trainkeel.base import faults, trace
from trainkeel.base.errors import BAD_INPUT, FINISHED, UsageError
from trainkeel.cluster.placement import find_placement
from trainkeel.config.compose import MULTIRUN_FLAGS, default_conf, quote, run_hydra
from trainkeel.config.job import Job
from trainkeel.launch.jobs import train_arguments, train_job
from trainkeel.launch.launcher import LAUNCH
from trainkeel.run.attempts import read_attempts
from trainkeel.run.checkpoints import committed_steps
from trainkeel.run.compare import Trace, read_lines, read_trace
from trainkeel.run.folder import read_result

SAVES = 6  # in a run; every third is evaluated
MOST_EVAL_BATCHES = 3


@dataclass(frozen=True)
class Verdict:
    trial: str
    status: Literal["pass", "fail", "skip"]
    detail: str  # what was seen
    cause: str = ""  # of a failure: the likely cause, and the fix


class Failed(Exception):
    def __init__(self, detail: str, cause: str = "") -> None:
        super().__init__(detail)
        self.detail, self.cause = detail, cause

    def verdict(self, trial: str) -> Verdict:
        return Verdict(trial, "skip" if type(self) is Skipped else "fail", self.detail, self.cause)


class Skipped(Failed):
    """The config rules the trial out."""


@dataclass(frozen=True)
class Plan:
    """What a run is. Runs of equal plans must end with equal bits."""

    job: Job = field(compare=False)
    steps: int
    save_every: int
    processes: int
    on_cpu: bool = False
    data_on_host: bool = False  # whatever train.data_on_device says, which is for one device

    @property
    def has_own_evaluators(self) -> bool:
        """Whether a `backend.config` file sets their times and sizes, which the drill can't."""
        return bool(self.job.config["backend"].get("config"))

    @property
    def evaluate_every(self) -> int:
        return 3 * self.save_every

    def job_in(self, folder: Path, **cluster: Any) -> Job:
        config = copy.deepcopy(self.job.config)
        config["logger"] = {}
        config["run"].update(dir=str(folder), remote=None, allow_changes=[])
        config["run"].update(branch_from=None, branch_step=None)  # its steps would be past ours
        config["cluster"].update({"processes": self.processes, "restarts": 0} | cluster)
        if self.on_cpu or config["cluster"]["processes"] != self.job.config["cluster"]["processes"]:
            config["cluster"]["shard_size"] = None  # which may not divide this many
        if self.on_cpu:
            config["cluster"]["device"] = "cpu"
        if self.data_on_host:
            config["train"]["data_on_device"] = False
            if config["backend"].get("cuda_graph"):
                config["backend"]["cuda_graph"] = False
        config["checkpointer"].update(every=self.save_every, every_seconds=None, keep=3)
        config["train"].update(steps=self.steps, epochs=None, patience=None, time_limit=None)
        config["train"]["profile"] = False
        config["train"]["log_every"] = self.save_every + 1  # so that saves fall inside its window
        evaluator = config["evaluator"]
        most = max(1, MOST_EVAL_BATCHES * evaluator["batch_size"] - 1)  # the last one is padded
        if not self.has_own_evaluators:
            evaluator["max_examples"] = min(most, evaluator["max_examples"] or most)
            evaluator["every"] = self.evaluate_every
        if evaluator.get("save_every"):
            evaluator["save_every"] = 1
        return replace(self.job, config=config)


def make_plan(overrides: Sequence[str], steps: int, scratch: Path) -> Plan:
    if any(flag in overrides for flag in MULTIRUN_FLAGS):
        raise UsageError("The drill tries one config. Leave out -m.")
    if find_placement().size > 1:
        raise UsageError("The drill starts its own ranks. Run it once, with cluster.processes=N.")
    save_every = max(2, -(-steps // SAVES))
    steps = SAVES * save_every
    jobs = []

    def keep(config: Any) -> None:
        jobs.append(train_job(config, HydraConfig.get(), ["trainkeel", "train"]))

    # As overrides, so that a value built from ${run.dir} or ${train.steps} follows them.
    ours = [f"run.dir={quote(str(scratch / 'run'))}", f"train.steps={steps}"]
    ours += ["hydra.mode=RUN", "hydra.run.dir=."]  # one job, and no folder of Hydra's
    run_hydra(default_conf(), "train", [*train_arguments([*overrides]), *ours], keep)
    if not jobs:
        raise UsageError("Hydra's own flags, such as --cfg, are for train.py.")
    if jobs[0].config["checkpointer"]["store"] is None:
        raise UsageError("With checkpointer=none there is nothing to resume from. Choose another.")
    return Plan(jobs[0], steps, save_every, jobs[0].config["cluster"]["processes"])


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
            raise Failed(f"it hung: still running after {self.limit:.0f} s", self.last_output())
        return self.code is not None

    def wait(self) -> None:
        while not self.ended_within(1.0):
            pass

    def trace(self) -> Trace:
        return read_trace(self.folder)

    def output(self) -> str:
        return (self.folder / "output.txt").read_text(errors="replace").strip()

    def refusal(self) -> str:
        """Returns the message, where the code is BAD_INPUT."""
        return self.output().rpartition("Error: ")[2]

    def last_output(self) -> str:
        return "\n".join(["Its last output:", *self.output().splitlines()[-12:]])

    def expect(self, code: int) -> None:
        if self.code != code:
            raise Failed(f"the exit code was {self.code}, not {code}", self.last_output())


class Run:
    def __init__(self, folder: Path, plan: Plan, limit: float | None = None) -> None:
        self.folder, self.path, self.plan, self._limit = folder, folder / "run", plan, limit
        self.attempts: list[Attempt] = []
        self.traced = True

    @contextmanager
    def started(self, fault: faults.Fault | None = None, **cluster: Any) -> Iterator[Attempt]:
        folder = self.folder / f"attempt{len(self.attempts) + 1}"
        folder.mkdir(parents=True)
        env = os.environ | self.plan.job_in(self.path, **cluster).environment()
        env[trace.VARIABLE] = str(folder) if self.traced else ""
        env[trace.LONGEST_EVERY] = str(self.plan.save_every)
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
        """Returns where the latest attempt started, by its own record."""
        return read_attempts(self.path).get(len(self.attempts), {}).get("from_step")

    def checkpoints(self) -> list[int]:
        """Returns the committed steps, newest first."""
        return committed_steps(self.path)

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

    def new(self, name: str, plan: Plan) -> Run:
        self._made += 1
        known = self._references.get(plan)
        limit = 120 + 10 * known.attempts[0].seconds if known else None
        return Run(self._scratch / f"{self._made}-{name}", plan, limit)

    def reference(self, plan: Plan) -> Run:
        if (run := self._references.get(plan)) is None:
            self._references[plan] = run = self.new("reference", plan)
            run.train()
            shutil.rmtree(run.path / "checkpoints", ignore_errors=True)
        if (attempt := run.attempts[0]).code == BAD_INPUT:
            raise UsageError(attempt.refusal())
        if attempt.code != FINISHED:
            where = f" in {plan.processes} processes" if plan.processes > 1 else ""
            raise Failed(f"it fails{where} with no fault", attempt.last_output())
        if (reached := run.result()["step"]) < plan.steps:
            raise UsageError(
                f"The run ends at step {reached}, and the drill needs {plan.steps}. Give it more "
                "data, or keep its hooks from stopping so early."
            )
        return run
