"""Pruning by pausing: all jobs run to a step and wait, and the best settings of each method go on.

A decision follows from scores that the runs keep, and sweep.json holds it before it takes effect.
"""

import json
import math
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from trainkeel.base.errors import BAD_INPUT, FINISHED, UsageError, describe
from trainkeel.base.files import write_json
from trainkeel.config import schema
from trainkeel.config.keys import differences, flatten, is_seed, settings_of
from trainkeel.loggers import RunInfo
from trainkeel.run.changes import as_list
from trainkeel.sweep.runner import Planned, Runner, is_same_attempt, open_remote


class Pruner:
    def __init__(self, runner: Runner, keys: schema.Sweep) -> None:
        self.runner, self._keep, varied = runner, keys.keep, sorted(runner.sweep.varied)
        self._steps: list[int] = sorted(set(as_list(keys.prune_at or [])))
        self._ranked: dict[int, list[Planned]] = defaultdict(list)  # a search adds to them
        self._file = runner.sweep.folder / "sweep.json"
        # What earlier commands stored holds for this one. Decisions are by step and job name.
        self._stored: dict[str, Any] = {"methods": None, "with_seed": [], "decisions": {}}
        with suppress(OSError, ValueError):
            self._stored |= json.loads(self._file.read_bytes())
        if keys.methods is not None:
            self._stored["methods"] = as_list(keys.methods)
        named = self._stored["methods"]
        self._tied = {*keys.zip} - {*(named or ())} if any(map(is_seed, keys.zip)) else set()
        self._methods = [key for key in varied if runner.is_group(key)] if named is None else named
        if self._steps and runner.sweep.kind != "train":
            raise UsageError("sweep.prune_at is for training. Leave it out.")

    def check(self, jobs: list[Planned], are_all: bool = True) -> None:
        """Refuses jobs that couldn't be paused or ranked."""
        if not (self._steps and (valid := [job for job in jobs if job.config])):
            return
        for method in self._grouped(valid):
            configs = [job.config for setting in method for job in setting if job.config]
            monitors = sorted({config["train"]["monitor"] for config in configs})
            modes = {config["train"]["monitor_mode"] for config in configs} - {None}
            if len(monitors) > 1 or len(modes) > 1:
                raise UsageError(
                    "Jobs that are ranked together need one train.monitor and train.monitor_mode. "
                    "Give them the same, or name the keys that tell them apart in sweep.methods."
                )
        longest = max(_check_job(job.config or {}, self._steps) for job in valid)
        if are_all and self._steps[-1] >= longest:
            raise UsageError(
                f"sweep.prune_at has {self._steps[-1]}, but the longest job ends at step "
                f"{longest}. Prune earlier."
            )

    def run(self, jobs: list[Planned]) -> bool:
        """Returns False if a decision has to wait for a job, or the sweep was stopped before it."""
        for setting in (setting for method in self._grouped(jobs) for setting in method):
            # A config can make any key follow the seed, which a run's folder doesn't show.
            configs = [flatten(job.config) for job in setting if job.config]
            tied = {key for config in configs[1:] for key in differences(configs[0], config)}
            self._stored["with_seed"] = sorted({*self._stored["with_seed"], *self._tied, *tied})
        self._write()
        for step in self._steps:
            self.runner.advance(jobs, step)
            if waits_for := [job.record.name for job in jobs if not _is_rankable(job)]:
                print(f"Nothing is pruned at step {step} without {waits_for[0]}.", file=sys.stderr)
                return False
            jobs = self._prune(jobs, step)
            if self.runner.sweep.is_stopping():
                return False
        self.runner.advance(jobs, None)
        return True

    def _prune(self, jobs: list[Planned], step: int) -> list[Planned]:
        """Returns the jobs that go on. One that has ever been let past this step is among them."""
        ranked = self._ranked[step] = list(dict.fromkeys([*self._ranked[step], *jobs]))
        decided = self._stored["decisions"].setdefault(str(step), {})
        best = {job: _best_until(job, step) for job in ranked}

        def has_gone_on(job: Planned) -> bool:
            if job.record.name in decided:
                return decided[job.record.name]["kept"]
            # A run that passed the step with no evaluation before it has nothing to be judged by.
            is_unscored = not best[job] and job.record.exit_code == FINISHED
            return is_unscored and job.result.get("step", 0) > step

        def rank(setting: list[Planned]) -> tuple[float, float, bool]:
            """In a tie, an earlier decision holds, and then the order of the jobs."""
            found = filter(None, (best[job] for job in setting))
            losses = [each["value"] * (1 if each["mode"] == "min" else -1) for each in found]
            failed = 1 - len(losses) / len(setting)
            return failed, fmean(losses or [0]), not any(map(has_gone_on, setting))

        kept: set[Planned] = set()
        for method in self._grouped(ranked):
            settings = sorted(method, key=rank)
            places = max(1, math.floor(self._keep * len(settings) + 0.5))
            for place, setting in enumerate(settings):
                kept.update(setting if place < places or any(map(has_gone_on, setting)) else ())
        for job in jobs:
            if (value := (best[job] or {}).get("value")) is not None:
                job.scores[step] = value
            decided[job.record.name] = {"value": value, "kept": job in kept}
        self._write()
        for job in jobs:
            if job not in kept and job.record.status == "paused":
                _mark_pruned(job)
                job.record.write(self.runner.sweep)
        within = f", ranked within each {' and '.join(self._methods)}" if self._methods else ""
        count = sum(job.record.status == "pruned" for job in jobs)
        print(f"At step {step}, {count} of {len(jobs)} jobs are pruned{within}.", flush=True)
        return [job for job in jobs if job in kept]

    def _write(self) -> None:
        if self.runner.sweep.kind == "train":
            write_json(self._file, self._stored)

    def _grouped(self, jobs: list[Planned]) -> list[list[list[Planned]]]:
        """Returns the jobs of each setting of each method."""
        typed = [dict(o.lstrip("+").partition("=")[::2] for o in job.overrides) for job in jobs]
        methods: dict[str, dict[str, list[Planned]]] = defaultdict(dict)
        for job, setting in zip(jobs, settings_of(typed, self._tied), strict=True):
            name = repr([setting.get(key) for key in self._methods])
            methods[name].setdefault(repr(setting), []).append(job)
        return [list(method.values()) for method in methods.values()]


def _check_job(config: dict[str, Any], steps: list[int]) -> float:
    """Returns the job's last step, or infinity if only the job can tell."""
    train, evaluator = config["train"], config["evaluator"]
    if not (config["checkpointer"]["store"] and evaluator["_target_"]):
        raise UsageError(
            "sweep.prune_at pauses and scores jobs: set a checkpointer and an evaluator."
        )
    if config["backend"].get("config"):
        return math.inf
    last = math.inf if train["epochs"] else train["steps"]
    group, name = f"{train['monitor']}/".split("/")[:2]
    between = [s for s in steps if s < last and s % (evaluator["every"] or math.inf)]
    if between and config.get("hooks") and (group != "eval" or name in config["hooks"]):
        raise UsageError(
            f"A hook gives {train['monitor']} only when the run is evaluated, and step "
            f"{between[0]} isn't. Prune at multiples of evaluator.every."
        )
    return last


def _is_rankable(job: Planned) -> bool:
    """A run that refused to go on, as when another job has its folder, hasn't failed."""
    if job.record.exit_code == BAD_INPUT and Path(job.record.folder, ".lock").exists():
        return job.result.get("status") == "failed"
    return job.record.status in ("paused", "finished", "skipped", "failed")


def _best_until(job: Planned, step: int) -> dict[str, Any] | None:
    """Returns the best `value` of train.monitor up to that step, and its `mode`."""
    result = {} if job.record.status == "failed" else job.result
    if str(step) in result.get("pauses", {}):
        return result["pauses"][str(step)]
    if not (best := result.get("best")) or best["step"] <= step:
        return best
    rows = RunInfo(Path(job.record.folder), "", step).earlier_rows()
    values = [row[best["metric"]] for _, row in rows if best["metric"] in row]
    choose = min if best["mode"] == "min" else max
    return best | {"value": choose(values)} if values else None


def _mark_pruned(job: Planned) -> None:
    """Leaves a run alone that somebody is continuing, here or from its remote."""
    job.record.status, result = "pruned", job.result
    if result.get("status") != "preempted":
        return
    write_json(file := Path(job.record.folder, "result.json"), result | {"status": "pruned"})
    try:
        if job.config and (remote := open_remote(job.config)) and is_same_attempt(remote, result):
            remote.upload("result.json", file)
    except Exception as error:
        problem = f"{job.record.name} isn't marked as pruned on its remote: {describe(error)}"
        print(f"Warning: {problem}", file=sys.stderr)
