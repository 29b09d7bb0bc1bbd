"""The user's config, made short and harmless."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from trainkeel.base import trace
from trainkeel.base.errors import UsageError
from trainkeel.cluster.placement import find_placement
from trainkeel.config.compose import MULTIRUN_FLAGS, default_conf, quote, run_hydra
from trainkeel.config.job import Job
from trainkeel.launch.jobs import train_arguments, train_job

SAVES = 6  # in a run; every third is evaluated
MOST_EVAL_BATCHES = 3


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
        """Those of a `backend.config` file, whose times and sizes the drill can't set."""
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

    def environment(self) -> dict[str, str]:
        return {trace.LONGEST_EVERY: str(self.save_every)}


def make_plan(overrides: Sequence[str], steps: int, scratch: Path) -> Plan:
    if any(flag in overrides for flag in MULTIRUN_FLAGS):
        raise UsageError("The drill tries one config. Leave out -m.")
    if find_placement().size > 1:
        raise UsageError("The drill starts its own ranks. Run it once, with cluster.processes=N.")
    save_every = max(2, -(-steps // SAVES))
    steps = SAVES * save_every
    jobs = []

    def keep(config: DictConfig) -> None:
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
