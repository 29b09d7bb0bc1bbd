"""Training, and opening a run, from Python. docs/python.md describes it."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf

from trainkeel.base.errors import UsageError
from trainkeel.base.undo import after_job, undoing
from trainkeel.config.build import escape
from trainkeel.config.compose import CONFIG_NAMES, SweepAsked, default_conf, quote, run_hydra
from trainkeel.config.job import Job
from trainkeel.launch.jobs import arguments, check_single, make_job, saved_config
from trainkeel.report.runs import read_curves
from trainkeel.run.folder import read_result

if TYPE_CHECKING:
    import pandas

log = logging.getLogger(__name__)

_busy = threading.Lock()


@dataclass(frozen=True)
class Run:
    """A run folder. Each use reads it again, so a live run's values are current."""

    path: Path

    @property
    def config(self) -> DictConfig:
        if not (saved := saved_config(self.path)):
            raise UsageError(f"{self.path}/config.yaml is missing or damaged. Put it back.")
        return OmegaConf.create(escape(saved), flags={"readonly": True})

    @property
    def result(self) -> dict[str, Any]:
        if not (result := read_result(self.path)):
            raise UsageError(f"{self.path} isn't a run folder: it has no readable result.json.")
        return result

    def metrics(self) -> "pandas.DataFrame":
        """Returns a row for each step, with NaN where a metric wasn't logged."""
        import pandas

        curves, damaged = read_curves(file := self.path / "metrics.jsonl")
        if damaged:
            log.warning(f"{damaged} of the lines in {file} can't be read.")
        columns = {k: pandas.Series(c.values, c.steps.astype(int)) for k, c in curves.items()}
        firsts = {key: column[~column.index.duplicated()] for key, column in columns.items()}
        return pandas.DataFrame(firsts).sort_index().rename_axis("step")

    def model(self, checkpoint: str | int = "last") -> Any:
        """Returns the module in evaluation mode. `checkpoint` is as eval.py's."""
        from trainkeel.jobs.eval_job import load_module
        from trainkeel.launch.guest import run_as_guest

        overrides = f"run.dir={quote(str(self.path))}", f"checkpoint={checkpoint}"
        with _one_call():
            job = _compose("eval", overrides, default_conf())
            job.config["run"]["remote"] = None  # fetching would write to the folder
            if job.config["backend"]["framework"] == "torch":
                job.config["train"]["compile"] = False
            return run_as_guest(job, load_module)


def load(path: str | os.PathLike[str]) -> Run:
    """Returns the run in that folder, and only reads."""
    run = Run(Path(os.path.abspath(os.path.expanduser(path))))
    _ = run.result  # refuses any other folder
    return run


def train(*overrides: str, conf: str | os.PathLike[str] | None = None) -> Run:
    """Trains or continues, as train.py does with these arguments. `conf` is the config folder.

    Raises UsageError or RunError. After an interrupt it saves, and raises KeyboardInterrupt.
    """
    from trainkeel.launch.guest import run_as_guest

    if odd := [override for override in overrides if not isinstance(override, str)]:
        raise UsageError(f'Give each override as a string, such as "seed=1", and not {odd[0]!r}.')
    folder = Path(conf or default_conf()).expanduser().absolute()
    if not folder.is_dir():
        raise UsageError(f"conf={folder} isn't a folder. Name the one that holds train.yaml.")
    with _one_call():
        job = _compose("train", overrides, folder)
        run_as_guest(job)
    return Run(Path(job.config["run"]["dir"]))


def _compose(kind: str, overrides: tuple[str, ...], conf: Path) -> Job:
    program, jobs = [sys.executable, "-m", "trainkeel", kind], []
    program += [] if conf == default_conf() else [f"--config-path={conf}"]

    def keep(config: DictConfig) -> None:
        check_single(hydra := HydraConfig.get())
        jobs.append(make_job(kind, config, hydra, program))

    # Hydra's own logging config would close the caller's handlers.
    args = [*arguments(kind, list(overrides), conf), "hydra/hydra_logging=none"]
    with suppress(SweepAsked, SystemExit):  # argparse exits at a flag that it doesn't know
        run_hydra(conf, CONFIG_NAMES[kind], args, keep)
    if not jobs:
        raise UsageError(
            "trainkeel.train trains one run. Call it in a loop, or use train.py for -m, "
            "hparams_search and Hydra's other flags."
        )
    return jobs[0]


@contextmanager
def _one_call() -> Iterator[None]:
    """Sets the caller's Hydra aside, and finds modules in the current folder, as train.py does."""
    if not _busy.acquire(blocking=False):
        raise UsageError("This process is running a job already. Start the other with train.py.")
    with undoing():
        after_job(_busy.release)
        after_job(os.chdir, here := os.getcwd())
        if here not in sys.path:
            sys.path.append(here)
            after_job(sys.path.remove, here)
        sources, singletons = SourcesRegistry.instance().types, Singleton._instances
        after_job(sources.update, {k: v for k, v in sources.items() if k == "file"})
        for kind in (GlobalHydra, HydraConfig, JobRuntime, VersionBase):
            if kind in singletons:
                after_job(singletons.update, {kind: singletons.pop(kind)})
            after_job(singletons.pop, kind, None)
        yield
