"""Takes a sweep's jobs to a step or to their end, and starts only those that have work to do.

A job that is there already is checked in this process, with no framework. If anything about it has
changed, or can't be told, it is started, and then says itself what follows from that.
"""

import copy
import io
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from trainkeel.base.errors import FINISHED, UsageError
from trainkeel.base.secrecy import scrub
from trainkeel.cluster.peers import Peers
from trainkeel.config.keys import differences, flatten, has_role
from trainkeel.config.schema import UNNAMED, Config
from trainkeel.data.inspection import data_record, inspect_data, sample_contents
from trainkeel.data.opening import open_data
from trainkeel.remote.location import Location
from trainkeel.run.changes import check_changes
from trainkeel.run.folder import SECONDS_BETWEEN_HEARTBEATS, has_reached, read_result, read_setup
from trainkeel.run.manifest import in_background
from trainkeel.sweep.job import Record, Sweep, describe_job, job_in_folder, repeating, run_job

SECONDS_BETWEEN_TOUCHES = 1.0  # of a waiting job's lock


@dataclass(eq=False)
class Planned:
    """A job, as the process that runs the sweep knows it."""

    overrides: list[str]
    subdir: str
    record: Record
    config: dict[str, Any] | None = None  # a training job's, unless that is bad
    is_unchanged: bool | None = None  # whether its run has this config and data, once looked at
    has_started: bool = False  # under this command
    scores: dict[int, float] = field(default_factory=dict)  # at the steps that it was ranked at

    @property
    def result(self) -> dict[str, Any]:
        with suppress(UsageError, OSError):  # the job reports that
            return read_result(Path(self.record.folder))
        return {}


class Runner:
    def __init__(self, sweep: Sweep, config: DictConfig, loader: Any) -> None:
        self.sweep, self.config, self._loader = sweep, config, loader
        self._context = HydraContext(loader, Callbacks(config))
        # Each launch sets its own task.
        self._launcher = Plugins.instance().instantiate_launcher(self._context, id, config)
        self._jobs: dict[tuple[str, ...], Planned] = {}
        self._by_groups: dict[tuple[str, ...], DictConfig] = {}
        self._is_same_data: dict[str, bool] = {}

    def is_group(self, key: str) -> bool:
        return key in self.config.hydra.runtime.choices or self._loader.repository.group_exists(key)

    def plan(self, overrides: list[list[str]]) -> list[Planned]:
        """Refuses an unknown key. A job with a bad value is left to fail, while the rest go on."""
        for each in overrides:
            if tuple(each) not in self._jobs:
                self._jobs[tuple(each)] = self._plan(each, len(self._jobs))
        return [self._jobs[tuple(each)] for each in overrides]

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Does what Hydra does around a sweep."""
        callbacks, name = self._context.callbacks, self.config.hydra.job.config_name
        callbacks.on_multirun_start(config=self.config, config_name=name)
        OmegaConf.save(self.config, self.sweep.folder / "multirun.yaml")
        yield
        callbacks.on_multirun_end(config=self.config, config_name=name)

    def advance(self, jobs: list[Planned], step: int | None) -> None:
        """Returns when each job has paused at `step`, has finished, or has ended in another way."""
        waiting = [job for job in dict.fromkeys(jobs) if not self._skip(job, step)]
        size = self.config.hydra.sweeper.get("max_batch_size") or len(jobs) or 1
        for batch in (waiting[start : start + size] for start in range(0, len(waiting), size)):
            first = batch[0].record.number
            places = {n: (job.record.number, job.subdir) for n, job in enumerate(batch, first)}
            task = partial(run_job, self.sweep, places, step)
            self._launcher.setup(
                hydra_context=self._context, task_function=task, config=self.config
            )
            with (
                repeating(SECONDS_BETWEEN_TOUCHES, lambda _: _show_life(jobs, on_remote=False)),
                repeating(SECONDS_BETWEEN_HEARTBEATS, lambda _: _show_life(jobs, on_remote=True)),
            ):
                returned = self._launcher.launch([job.overrides for job in batch], first)
            for job, ended in zip(batch, returned, strict=True):
                job.record, job.has_started = ended.return_value, True

    def records(self) -> list[Record]:
        """How each job last ended, even if its launcher has failed."""
        paths = sorted(self.sweep.mailbox.glob("*.json"), key=lambda path: int(path.stem))
        return [Record(**json.loads(path.read_bytes())) for path in paths]

    def _plan(self, overrides: list[str], number: int) -> Planned:
        whole = self._compose(overrides)
        whole.hydra.job.num = whole.hydra.job.id = number
        HydraConfig.instance().set_config(whole)
        composed = OmegaConf.masked_copy(whole, [str(key) for key in whole if key != "hydra"])
        if composed.get("sweep") != self.config.get("sweep"):
            raise UsageError(
                "A swept option sets keys under sweep, which hold for all jobs. Give them on the "
                "command line, or in a config that isn't swept."
            )
        subdir = scrub(str(whole.hydra.sweep.subdir), "message")
        job = Planned(overrides, subdir, describe_job(self.sweep, composed, number, subdir))
        if self.sweep.kind == "train":
            with suppress(Exception), redirect_stderr(io.StringIO()):  # the job will say all this
                job.config = job_in_folder(self.sweep, job.record, composed).config
        if job.config:
            self.sweep.gpus.needed(job.config)
        return job

    def _compose(self, overrides: list[str]) -> DictConfig:
        """Gives what Hydra would in 0.15 s, but reads each choice of options only once."""
        parsed = OverridesParser.create().parse_overrides(overrides)
        values = [
            o for o in parsed if isinstance(o.value(), dict) or not self.is_group(o.key_or_group)
        ]
        groups = tuple(str(o.input_line) for o in parsed if o not in values)
        if groups not in self._by_groups:
            self._by_groups[groups] = self._loader.load_sweep_config(self.config, list(groups))
        config = copy.deepcopy(self._by_groups[groups])
        self._loader._apply_overrides_to_config(values, config)
        config.hydra.overrides.task, naming = overrides, config.hydra.job.config.override_dirname
        config.hydra.job.override_dirname = get_overrides_dirname(parsed, **naming)
        return config

    def _skip(self, job: Planned, step: int | None) -> bool:
        """Returns whether the job has no need to start, and if so, records how it stands."""
        if job.record.status in ("finished", "failed"):  # under this command
            return True
        result = job.result
        if is_finished := result.get("status") == "finished":
            may_skip = self._is_unchanged(job, result)  # otherwise it may have been extended
        else:
            is_there = step is not None and has_reached(result, step)
            may_skip = is_there and (job.has_started or self._is_unchanged(job, result))
        if may_skip:
            job.record.status = "skipped" if is_finished else "paused"
            job.record.exit_code = FINISHED
            job.record.note_best(result)
            job.record.write(self.sweep)
        return may_skip

    def _is_unchanged(self, job: Planned, result: dict[str, Any]) -> bool:
        if job.is_unchanged is None:
            job.is_unchanged = False
            with suppress(Exception, SystemExit):
                job.is_unchanged = bool(job.config) and self._matches(job.config or {}, result)
        return job.is_unchanged

    def _matches(self, config: dict[str, Any], result: dict[str, Any]) -> bool:
        if not (setup := read_setup(folder := Path(config["run"]["dir"]))):
            return False
        saved, data = setup
        changed = differences(flatten(saved), flatten(config)).keys() - {"run.dir"}
        if any(key == "run.remote" or not has_role(key, UNNAMED) for key in changed):
            return False
        check_changes(setup, (config, data), [], True, folder)  # such as the order of the hooks
        if (remote := open_remote(config)) and not is_same_attempt(remote, result):
            return False
        # Jobs that had the same data from the same keys need only one look at it.
        key = json.dumps([config["data"], config["evaluator"].get("final_sets"), data])
        if key not in self._is_same_data:
            self._is_same_data[key] = False  # and it stays so, if opening it fails
            self._is_same_data[key] = _has_same_data(Config.model_validate(config), data)
        return self._is_same_data[key]


def _show_life(jobs: list[Planned], on_remote: bool) -> None:
    """Sends a heartbeat for each job that waits for the sweep, so that its followers wait too."""
    for job in (job for job in jobs if job.result.get("status") == "preempted"):
        with suppress(Exception):  # a job's own writes report what is wrong
            if not on_remote:
                os.utime(Path(job.record.folder, ".lock"))
            elif job.config and (remote := open_remote(job.config)):
                remote.send_heartbeat()


def open_remote(config: dict[str, Any]) -> Location | None:
    if not config["run"]["remote"]:
        return None
    remote = Location(config["run"]["remote"])
    remote.timeout = config["run"]["remote_timeout"]
    return remote


def is_same_attempt(remote: Location, result: dict[str, Any]) -> bool:
    return remote.result().get("attempt_id") == result.get("attempt_id")


def _has_same_data(config: Config, before: dict[str, Any]) -> bool:
    """Opens the data as a job would, and compares it with the run's data.json."""

    def compare() -> bool:
        node = config.data.model_dump(by_alias=True, exclude_unset=True) | {"workers": 0}
        offered = {"previous": before["derived"], "final_sets": list(config.evaluator.final_sets)}
        data = open_data(node, None, Peers(), ExitStack(), config.seed, **offered)
        sets, samples = data_record(data, inspect_data(data))["sets"], before.get("samples", {})
        return sets == before["sets"] and sample_contents(data, samples) == samples

    environment = dict(os.environ)  # the jobs mustn't inherit what the data's modules set
    logging.disable(logging.WARNING)
    try:
        return in_background("data", compare).result(config.cluster.stall_timeout)
    finally:
        logging.disable(logging.NOTSET)
        os.environ.clear()
        os.environ.update(environment)
