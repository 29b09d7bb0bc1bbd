"""The process that runs a sweep: it plans it, hands the jobs to Hydra, and tells how they ended."""

import json
import os
import shlex
import shutil
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from trainkeel.base.errors import (
    BAD_INPUT,
    FAILED,
    FINISHED,
    INTERRUPTED,
    PREEMPTED,
    UsageError,
    describe,
)
from trainkeel.base.secrecy import printable
from trainkeel.cluster.placement import find_placement
from trainkeel.cluster.signals import STOP_SIGNALS
from trainkeel.config.check import refuse_credentials
from trainkeel.config.compose import quote, run_hydra, store_typed_secrets
from trainkeel.config.job import python_path
from trainkeel.config.keys import lookup
from trainkeel.config.paths import START
from trainkeel.launch.jobs import (
    arguments,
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
from trainkeel.run.folder import read_result
from trainkeel.sweep.job import Halted, Record, Sweep, run_job
from trainkeel.sweep.launchers import joblib_override

DEFAULT_FOLDER = "sweeps"  # as hydra.sweep.dir, it stands for a new folder inside it
WIDEST_CELL = 40
FOLD = "data.fold"


def run_sweep(
    kind: str, args: list[str], program: list[str], conf: Path, config: DictConfig
) -> int:
    """`config` is what Hydra composed from `args`, without the keys that vary."""
    sweep = _plan(kind, program, config)
    created = _create_folder(sweep)
    os.environ["PYTHONPATH"] = python_path()  # for submitit's tasks
    hydra_args = [*arguments(kind, args, conf), *_hydra_overrides(sweep, config)]
    problem: BaseException | None = None
    try:
        with _stopping_on_signals(sweep), suppress(Halted):
            run_hydra(conf, kind, hydra_args, partial(run_job, sweep))
    except (Exception, KeyboardInterrupt) as error:
        problem = error
    paths = sorted(sweep.mailbox.glob("*.json"), key=lambda path: int(path.stem))
    records, stopped = [Record(**json.loads(p.read_bytes())) for p in paths], sweep.is_stopping()
    if problem is None or isinstance(problem, UsageError):  # otherwise jobs may still be queued
        shutil.rmtree(sweep.mailbox, ignore_errors=True)
    if isinstance(problem, UsageError) and not records:
        _remove_folder(sweep, created)
        raise problem

    if records:
        print(printable(_summary(sweep, records)), flush=True)
    code = _overall_exit_code(records)
    if isinstance(problem, KeyboardInterrupt):
        code = INTERRUPTED
    elif problem:
        print(f"Hydra ended the sweep with {describe(problem)}", file=sys.stderr)
        code = FAILED
    elif stopped and sweep.direction:
        code = code or PREEMPTED  # the search has trials left
    if code != FINISHED:
        folder = f"hydra.sweep.dir={quote(str(sweep.folder))}"
        again = [*store_typed_secrets(without_key(args, "hydra.sweep.dir")), folder]
        print(f"To continue the sweep:\n  {shlex.join([*program, *again])}")
    return code


def _plan(kind: str, program: list[str], config: DictConfig) -> Sweep:
    if find_placement().size > 1:
        raise UsageError(
            "A sweep starts its own processes, so run -m without torchrun, srun or mpirun. "
            "Use cluster.processes=N, or hydra/launcher=slurm."
        )
    sweeper: Any = OmegaConf.to_container(config.hydra.sweeper)
    params = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    overrides = [*params, *as_typed(config.hydra.overrides.task)]
    # Each job checks this too, but by then Hydra has saved a URL's query in multirun.yaml.
    unresolved: Any = OmegaConf.to_container(config)
    for url in (by_key(overrides).get("run.remote"), unresolved.get("run", {}).get("remote")):
        refuse_credentials(str(url))
    last = {o.key_or_group: o for o in OverridesParser.create().parse_overrides(overrides)}
    varied = frozenset(key for key, override in last.items() if override.is_sweep_override())
    return Sweep(kind, program, _folder(kind, config), varied, _direction(config))


def _hydra_overrides(sweep: Sweep, config: DictConfig) -> list[str]:
    """The overrides that make Hydra carry out the plan."""
    overrides = ["~hydra.callbacks.detect_sweep", f"hydra.sweep.dir={quote(str(sweep.folder))}"]
    if sweep.direction:
        overrides.append(f"hydra.sweeper.direction={sweep.direction}")
    if "joblib" in config.hydra.launcher._target_:
        overrides.append(joblib_override())
    if sweep.kind == "train" and START not in by_key(as_typed(config.hydra.overrides.task)):
        # So that a job which is yet to begin reads relative paths as the earlier ones did.
        earlier = next(sweep.folder.glob("*/config.yaml"), None)
        if earlier and (start := lookup(saved_config(earlier.parent), START)):
            overrides.append(f"++{START}={quote(start)}")
    return overrides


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


def _direction(config: DictConfig) -> str | None:
    """`auto` is a guess: a metric declares its direction only in a job, which checks this one."""
    direction = config.hydra.sweeper.get("direction")
    if direction == "auto":
        train = config.get("train", {})
        mode = train.get("monitor_mode") or ("max" if "acc" in train.get("monitor", "") else "min")
        return f"{mode}imize"
    name = getattr(direction, "name", direction)
    if name not in (None, "minimize", "maximize"):
        raise UsageError(f"hydra.sweeper.direction={name}: expected auto, minimize or maximize.")
    return name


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
    if created:
        (sweep.folder / "multirun.yaml").unlink(missing_ok=True)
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


def _across_folds(sweep: Sweep, records: list[Record]) -> Iterator[str]:
    """Averages the last evaluation, since the best one was chosen by the fold that it scores."""
    groups = defaultdict(list)
    for record in records if FOLD in sweep.varied and sweep.kind == "train" else ():
        rest = [o for o in record.overrides if o.partition("=")[0] in {*sweep.varied} - {FOLD}]
        if record.status in ("finished", "skipped"):
            groups[" ".join(rest)].append(read_result(sweep.folder / record.name)["metrics"])
    for name, results in groups.items():
        yield f"\nMean ± standard deviation of {len(results)} folds, at the end: {name}".rstrip()
        for key in (key for key in results[0] if not key.endswith("/examples")):
            values = [result.get(key) for result in results]
            if len(values) > 1 and all(isinstance(value, int | float) for value in values):
                yield f"  {key}  {number(fmean(values))} ± {stdev(values):.2g}"


def _cell(value: str) -> str:
    value = " ".join(value.split())
    return value if len(value) <= WIDEST_CELL else f"...{value[3 - WIDEST_CELL :]}"
