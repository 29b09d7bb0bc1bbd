"""The command that runs a sweep: it checks it, has its jobs run, and tells how they ended."""

import itertools
import os
import shlex
import shutil
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeperConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainkeel.base.errors import (
    BAD_INPUT,
    FAILED,
    FINISHED,
    INTERRUPTED,
    PREEMPTED,
    UsageError,
    describe,
    did_you_mean,
    listed,
)
from trainkeel.base.secrecy import printable
from trainkeel.cluster.placement import find_placement
from trainkeel.cluster.signals import STOP_SIGNALS
from trainkeel.config import schema
from trainkeel.config.check import check_part, refuse_credentials
from trainkeel.config.compose import quote, short_errors, store_typed_secrets
from trainkeel.config.job import python_path
from trainkeel.config.keys import lookup
from trainkeel.config.paths import START
from trainkeel.launch.jobs import (
    as_typed,
    by_key,
    default_name,
    local_path,
    refuse_secret_folder,
    resolved_overrides,
    saved_config,
    without_key,
)
from trainkeel.launch.launcher import handling_signals
from trainkeel.loggers.console import aligned, number
from trainkeel.run import user_code
from trainkeel.run.attempts import read_attempts, recorded_code
from trainkeel.run.changes import as_list
from trainkeel.run.folder import read_result
from trainkeel.sweep.gpus import Gpus
from trainkeel.sweep.job import Record, Sweep
from trainkeel.sweep.launchers import joblib_override
from trainkeel.sweep.pruning import Pruner
from trainkeel.sweep.runner import Runner
from trainkeel.sweep.search import Search

DEFAULT_FOLDER = "sweeps"  # as hydra.sweep.dir, it stands for a new folder inside it
OWN_FILES = ("multirun.yaml", "sweep.json", "optuna.journal")
WIDEST_CELL = 40
FOLD = "data.fold"


def run_sweep(
    kind: str, args: list[str], program: list[str], conf: Path, config: DictConfig, loader: Any
) -> int:
    """`config` is what Hydra's `loader` composed from `args`, without the keys that vary."""
    with short_errors(conf):
        overrides = _overrides(config, loader)
        keys = _sweep_keys(config, overrides)
        varied = frozenset(o.key_or_group for o in overrides if o.is_sweep_override())
        gpus = Gpus.under(config.hydra.launcher, keys.gpus_per_job)
        sweep = Sweep(kind, program, _folder(kind, config), varied, gpus)
        overrides += _earlier_start(sweep, config)
        runner = Runner(sweep, config := _launch_config(sweep, config, loader), loader)
        pruner, search = Pruner(runner, keys), None
        if config.hydra.sweeper._target_ == BasicSweeperConf._target_:
            jobs = runner.plan(_grid(overrides, keys.zip))
            pruner.check(jobs)
        else:
            search = Search(pruner, overrides, keys)

    created = _create_folder(sweep)
    os.environ["PYTHONPATH"] = python_path()  # for submitit's tasks
    problem: BaseException | None = None
    is_complete = False
    try:
        with _stopping_on_signals(sweep), short_errors(conf), runner.launching():
            is_complete = search.run() if search else pruner.run(jobs)
    except (Exception, KeyboardInterrupt) as error:
        problem = error
    records = runner.records()
    if problem is None or isinstance(problem, UsageError):  # otherwise jobs may still be queued
        shutil.rmtree(sweep.mailbox, ignore_errors=True)
    if records:
        print(printable(_summary(sweep, records)), flush=True)
        _warn_of_changed_code(records)
    if isinstance(problem, UsageError):
        _remove_folder(sweep, [] if records else created)
        raise problem

    code = _overall_exit_code(records) or (FINISHED if is_complete else PREEMPTED)
    if isinstance(problem, KeyboardInterrupt):
        code = INTERRUPTED
    elif problem:
        print(f"The sweep ended with {describe(problem)}", file=sys.stderr)
        code = FAILED
    if code != FINISHED:
        folder = f"hydra.sweep.dir={quote(str(sweep.folder))}"
        again = [*store_typed_secrets(without_key(args, "hydra.sweep.dir")), folder]
        print(f"To continue the sweep:\n  {shlex.join([*program, *again])}")
    return code


def _overrides(config: DictConfig, loader: Any) -> list[Override]:
    """Returns the last override of each key, from hydra.sweeper.params and the command line."""
    if find_placement().size > 1:
        raise UsageError(
            "A sweep starts its own processes, so run -m without torchrun, srun or mpirun. "
            "Use cluster.processes=N, or hydra/launcher=slurm."
        )
    sweeper: Any = OmegaConf.to_container(config.hydra.sweeper)
    params = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    overrides = [*params, *as_typed(config.hydra.overrides.task)]
    # Each job checks this too, but by then a URL's query is saved in multirun.yaml.
    unresolved: Any = OmegaConf.to_container(config)
    for url in (by_key(overrides).get("run.remote"), unresolved.get("run", {}).get("remote")):
        refuse_credentials(str(url))
    parsed = OverridesParser.create(loader).parse_overrides(overrides)
    return list({override.get_key_element(): override for override in parsed}.values())


def _sweep_keys(config: DictConfig, overrides: list[Override]) -> schema.Sweep:
    node = OmegaConf.to_container(config.sweep, resolve=True) if config.get("sweep") else {}
    keys = check_part("sweep", node, schema.Sweep)
    given = {override.key_or_group: override for override in overrides}
    for key, override in given.items():
        if key.startswith("sweep.") and override.is_sweep_override():
            raise UsageError(f"{key} holds for the whole sweep. Write a list as '{key}=[a,b]'.")
    if "sweep.keep" in given and not keys.prune_at:
        raise UsageError("sweep.keep needs steps to prune at. Add 'sweep.prune_at=[STEP]'.")
    keys.zip = [key.lstrip("+") for key in keys.zip]
    for name, named in (("zip", keys.zip), ("methods", as_list(keys.methods or []))):
        for key in (key for key in named if key not in given):
            hint = did_you_mean(key, given)
            raise UsageError(f"sweep.{name} has {key}, which this sweep doesn't set. {hint}")
    return keys


def _earlier_start(sweep: Sweep, config: DictConfig) -> list[Override]:
    """So that a job which is yet to begin reads relative paths as the earlier ones did."""
    earlier = next(sweep.folder.glob("*/config.yaml"), None) if sweep.kind == "train" else None
    start = earlier and lookup(saved_config(earlier.parent), START)
    if not start or START in by_key(as_typed(config.hydra.overrides.task)):
        return []
    return OverridesParser.create().parse_overrides([f"++{START}={quote(start)}"])


def _grid(overrides: list[Override], zipped: list[str]) -> list[list[str]]:
    """Returns each job's overrides, in Hydra's order. The `zipped` keys make one axis."""
    columns: dict[str, list[str]] = {}
    axes: dict[str, list[str]] = defaultdict(list)
    for override in overrides:
        key = override.get_key_element()
        if not override.is_sweep_override():
            columns[key] = [override.get_value_element_as_str()]
        elif override.is_discrete_sweep():
            columns[key] = list(override.sweep_string_iterator())
        else:
            raise UsageError(
                f"{key} has an interval. List its values, or add hparams_search=optuna."
            )
        axes["sweep.zip" if override.key_or_group in zipped else key].append(key)
    if len({len(columns[key]) for key in axes.get("sweep.zip", ())}) > 1:
        counts = ", ".join(f"{key} has {len(columns[key])}" for key in axes["sweep.zip"])
        raise UsageError(f"The keys in sweep.zip need the same number of values, but {counts}.")
    jobs = []
    for places in itertools.product(*(range(len(columns[keys[0]])) for keys in axes.values())):
        place = {key: at for keys, at in zip(axes.values(), places, strict=True) for key in keys}
        jobs.append([f"{key}={values[place[key]]}" for key, values in columns.items()])
    return jobs


def _launch_config(sweep: Sweep, config: DictConfig, loader: Any) -> DictConfig:
    """Composes the config again, with what the launcher must know of the sweep."""
    given = [*as_typed(config.hydra.overrides.hydra), *as_typed(config.hydra.overrides.task)]
    overrides = ["~hydra.callbacks.detect_sweep", f"hydra.sweep.dir={quote(str(sweep.folder))}"]
    if "joblib" in config.hydra.launcher._target_:
        overrides.append(joblib_override())
    name = config.hydra.job.config_name
    return loader.load_configuration(name, [*given, *overrides], RunMode.MULTIRUN)


def _folder(kind: str, config: DictConfig) -> Path:
    refuse_secret_folder(config.hydra.sweep, "hydra.sweep.dir")
    named = str(config.hydra.sweep.dir)
    given = by_key(as_typed(config.hydra.overrides.hydra))
    if named == DEFAULT_FOLDER and "hydra.sweep.dir" not in given:
        if kind == "train" and not OmegaConf.is_interpolation(config.run, "dir") and config.run.dir:
            named = str(config.run.dir)
        else:
            overrides = resolved_overrides(config.hydra.overrides.task, config)
            named = f"{DEFAULT_FOLDER}/{default_name(overrides)}"
    folder = Path(local_path(named))
    if folder.is_dir() and read_result(folder):
        raise UsageError(f"{folder} holds a single run. Give the sweep a folder of its own.")
    return folder


def _create_folder(sweep: Sweep) -> list[Path]:
    """Returns the folders that it had to create, innermost first."""
    created = [path for path in (sweep.folder, *sweep.folder.parents) if not os.path.exists(path)]
    try:
        sweep.mailbox.mkdir(parents=True)
    except OSError as error:
        message = f"Can't use {sweep.folder}: {error.strerror}. Check hydra.sweep.dir."
        raise UsageError(message) from None
    return created


def _remove_folder(sweep: Sweep, created: list[Path]) -> None:
    for name in OWN_FILES if created else ():
        (sweep.folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        for path in created:
            path.rmdir()


def _stopping_on_signals(sweep: Sweep) -> AbstractContextManager[None]:
    interrupted = False

    def handle(number: int) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        sweep.stop()
        hint = " Press Ctrl-C again to leave at once." if interrupted else ""
        with suppress(OSError):
            os.write(2, f"\nSaving the running jobs, and starting no more.{hint}\n".encode())

    return handling_signals(STOP_SIGNALS, handle)


def _overall_exit_code(records: list[Record]) -> int:
    codes = {record.exit_code for record in records}
    if codes == {BAD_INPUT}:
        return BAD_INPUT
    return FAILED if codes - {FINISHED, PREEMPTED} else max(codes, default=FINISHED)


def _summary(sweep: Sweep, records: list[Record]) -> str:
    keys = sorted(sweep.varied)
    metrics = sorted({record.metric for record in records if record.metric})
    best = "best " if sweep.kind == "train" else ""
    rows = [["#", *keys, "status", *(best + metric for metric in metrics), "folder"]]
    for record in records:
        values = dict(override.partition("=")[::2] for override in record.overrides)
        varied = [_cell(values.get(key, "-")) for key in keys]
        scores = [number(record.value if metric == record.metric else None) for metric in metrics]
        rows.append([str(record.number), *varied, record.status, *scores, record.name])
    causes = [f"\nJob {r.number} ({r.name}):\n  {r.error}" for r in records if r.error]
    folds = _across_folds(sweep, records)
    return "\n".join(["", aligned(rows), *folds, *causes, "", f"Sweep folder: {sweep.folder}"])


def _warn_of_changed_code(records: list[Record]) -> None:
    """A job that trains gives this warning itself."""
    idle = [Path(record.folder) for record in records if record.status in ("skipped", "pruned")]
    versions = {frozenset(recorded_code(read_attempts(folder)).items()) for folder in idle}
    if changed := {name for code in versions for name in user_code.changed_since(dict(code))}:
        print(
            f"Warning: some results are from before a change to {listed(sorted(changed))}. "
            "To train all jobs on the new code, use a new hydra.sweep.dir.",
            file=sys.stderr,
        )


def _across_folds(sweep: Sweep, records: list[Record]) -> Iterator[str]:
    """Averages the last evaluation, since the best one was chosen by the fold that it scores."""
    groups = defaultdict(list)
    for record in records if FOLD in sweep.varied and sweep.kind == "train" else ():
        rest = [o for o in record.overrides if o.partition("=")[0] in {*sweep.varied} - {FOLD}]
        if record.status in ("finished", "skipped"):
            groups[" ".join(rest)].append(read_result(Path(record.folder))["metrics"])
    for name, results in groups.items():
        yield f"\nMean ± standard deviation of {len(results)} folds, at the end: {name}".rstrip()
        for key in (key for key in results[0] if not key.endswith("/examples")):
            values = [result.get(key) for result in results]
            if len(values) > 1 and all(isinstance(value, int | float) for value in values):
                yield f"  {key}  {number(fmean(values))} ± {stdev(values):.2g}"


def _cell(value: str) -> str:
    value = " ".join(value.split())
    return value if len(value) <= WIDEST_CELL else f"...{value[3 - WIDEST_CELL :]}"
