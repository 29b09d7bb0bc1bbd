"""hparams_search=optuna, through Optuna's ask-and-tell interface.

Each start asks for all trials again, from the first, which brings a seeded sampler back to where it
was. The storage gets a trial only once it has ended, so a kill leaves none half written.
"""

import importlib.util
import sys
from typing import Annotated, Any, Literal

from hydra.core.override_parser.types import Override, Transformer
from omegaconf import OmegaConf
from pydantic import Field

from trainkeel.base.errors import FINISHED, UsageError, describe
from trainkeel.config import schema
from trainkeel.config.build import build, escape
from trainkeel.config.check import check_part
from trainkeel.launch.jobs import short_hash
from trainkeel.sweep.job import identity
from trainkeel.sweep.pruning import Pruner
from trainkeel.sweep.runner import Planned


class Settings(schema.Closed):
    """hydra.sweeper's keys, but for `params`."""

    sampler: schema.Open
    direction: Literal["auto", "minimize", "maximize"]
    n_trials: schema.Count
    n_jobs: schema.Count
    max_failure_rate: Annotated[float, Field(ge=0, le=1)]
    storage: str | None
    study_name: str | None


class Search:
    def __init__(self, pruner: Pruner, overrides: list[Override], keys: schema.Sweep) -> None:
        self._pruner, self._runner, self._sweep = pruner, pruner.runner, pruner.runner.sweep
        node = self._runner.config.hydra.sweeper
        if node._target_ != f"{__name__}.Search":
            raise UsageError("A sweep is a grid or an Optuna search. Leave hydra/sweeper out.")
        if importlib.util.find_spec("optuna") is None:
            raise UsageError("A search needs Optuna. Run: pip install -e '.[optuna]'")
        if keys.zip:
            raise UsageError("A search draws each key on its own. Leave sweep.zip out.")
        given = {key: node[key] for key in node if key not in ("_target_", "params")}
        given["sampler"] = OmegaConf.to_container(node.sampler, resolve=True)
        self._settings = check_part("hydra.sweeper", given, Settings)
        self._direction: Any = self._settings.direction
        if self._direction == "auto":  # a guess: a metric declares its direction only in a job
            train = self._runner.config.get("train", {})
            mode = train.get("monitor_mode") or (
                "max" if "acc" in train.get("monitor", "") else "min"
            )
            self._direction = f"{mode}imize"
        self._space, self._fixed = {}, []
        for override in overrides:
            if override.is_sweep_override():
                self._space[override.get_key_element()] = _distribution(override)
            else:
                key, value = override.get_key_element(), override.get_value_element_as_str()
                self._fixed.append(f"{key}={value}")
        # Trials with other keys or another space are no part of this search.
        fixed = identity(self._fixed, (), self._sweep.kind)
        ranges = sorted((o.key_or_group, o.input_line) for o in overrides if o.is_sweep_override())
        self._name = f"{self._sweep.folder.name}-{short_hash(fixed, ranges, self._direction)}"

    def run(self) -> bool:
        """Returns False if the search has trials left."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        settings, stored = self._settings, self._open_storage()
        sampler = build("hydra.sweeper.sampler", settings.sampler)
        study = optuna.create_study(sampler=sampler, direction=self._direction)
        own = [t for t in stored.trials if t.user_attrs.get("search") == self._name]
        study.add_trials(t for t in stored.trials if t not in own and t.state.is_finished())
        drawn = {trial.user_attrs["trial"]: trial.params for trial in own}
        known = {(trial.user_attrs["trial"], trial.state) for trial in own}

        for first in range(0, settings.n_trials, settings.n_jobs):
            numbers = range(first, min(first + settings.n_jobs, settings.n_trials))
            trials = [study.ask(self._space) for _ in numbers]
            params = [drawn.get(n, trial.params) for n, trial in zip(numbers, trials, strict=True)]
            typed = [[f"{key}={each[key]}" for key in self._space] for each in params]
            jobs = self._runner.plan([[*each, *self._fixed] for each in typed])
            if any(job.config and not job.config["evaluator"]["_target_"] for job in jobs):
                raise UsageError("A search compares train.monitor. Leave evaluator=none out.")
            self._pruner.check(jobs, are_all="train.steps" not in self._sweep.varied)
            if self._sweep.is_stopping() or not self._pruner.run(jobs):
                return False
            if any(job.record.status in ("stopped", "not started") for job in jobs):
                return False
            for number, trial, used, job in zip(numbers, trials, params, jobs, strict=True):
                ended = self._ended_trial(number, used, job)
                _tell(study, trial, ended)
                if (number, ended.state) not in known:
                    stored.add_trial(ended)
            self._write_best(study)
            failed = sum(job.record.exit_code != FINISHED for job in jobs)
            if failed / len(jobs) > settings.max_failure_rate:
                print("The search stops, at hydra.sweeper.max_failure_rate.", file=sys.stderr)
                return False
        return True

    def _open_storage(self) -> Any:
        import optuna
        from optuna.storages import JournalStorage, journal

        file = str(self._sweep.folder / "optuna.journal")
        storage = self._settings.storage or JournalStorage(journal.JournalFileBackend(file))
        name = self._settings.study_name or self._name
        try:
            stored = optuna.create_study(
                storage=storage, study_name=name, direction=self._direction, load_if_exists=True
            )
        except Exception as error:
            raise UsageError(f"Can't use hydra.sweeper.storage: {describe(error)}") from None
        if [each.name.lower() for each in stored.directions] != [self._direction]:
            raise UsageError(
                f"The study {name} doesn't {self._direction}. Set another hydra.sweeper.study_name."
            )
        return stored

    def _ended_trial(self, number: int, params: dict[str, Any], job: Planned) -> Any:
        from optuna.trial import TrialState, create_trial

        record = job.record
        best = job.result.get("best") if record.exit_code == FINISHED else None
        if best and not self._direction.startswith(best["mode"]):
            raise UsageError(
                f"The search would {self._direction} {best['metric']}, whose best is its "
                f"{best['mode']}. Set hydra.sweeper.direction={best['mode']}imize."
            )
        if record.status == "pruned":
            state, value = TrialState.PRUNED, job.scores.get(max(job.scores, default=0))
        elif record.exit_code == FINISHED and record.value is not None:
            state, value = TrialState.COMPLETE, record.value
        else:
            state, value = TrialState.FAIL, None
        return create_trial(
            state=state,
            value=value,
            params=params,
            distributions=self._space,
            intermediate_values=job.scores,
            user_attrs={"search": self._name, "trial": number, "folder": record.folder},
        )

    def _write_best(self, study: Any) -> None:
        if any(trial.state.name == "COMPLETE" for trial in study.get_trials(deepcopy=False)):
            best = {
                "name": "optuna",
                "best_params": study.best_params,
                "best_value": study.best_value,
            }
            OmegaConf.save(escape(best), self._sweep.folder / "optimization_results.yaml")


def _tell(study: Any, trial: Any, ended: Any) -> None:
    """A stored trial takes the place of one that was drawn otherwise, as with no seed."""
    if trial.params != ended.params:
        study.tell(trial, state=type(ended.state).FAIL)
        study.add_trial(ended)
        return
    for step, value in ended.intermediate_values.items():
        trial.report(value, step)
    study.tell(trial, ended.value if ended.state.name == "COMPLETE" else None, ended.state)


def _distribution(override: Override) -> Any:
    """As Hydra's Optuna plugin reads it, so a range includes its end."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    value: Any = override.value()
    try:
        if override.is_interval_sweep():
            low, high, step = value.start, value.end, None
        elif override.is_range_sweep() and not value.shuffle:
            low, high, step = value.start, value.stop, value.step
        else:
            choices: Any = list(override.sweep_iterator(Transformer.encode))
            return CategoricalDistribution(choices)
        is_log = step is None and "log" in value.tags
        if all(isinstance(number, int) for number in (low, high, step or 1)):
            return IntDistribution(low, high, log=is_log, step=step or 1)
        return FloatDistribution(low, high, log=is_log, step=step)
    except ValueError as error:
        raise UsageError(f"Optuna can't search {override.input_line}: {error}") from None
