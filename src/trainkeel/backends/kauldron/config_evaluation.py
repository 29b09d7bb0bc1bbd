"""The evaluators of the user's Kauldron config, as a run's evaluation."""

import dataclasses
import math
from contextlib import suppress
from typing import Any

import numpy as np
from kauldron import kd

from trainkeel.backends.kauldron.config_file import ConfigFile
from trainkeel.backends.kauldron.evaluator import CheckpointedEvaluator
from trainkeel.backends.kauldron.pipeline import inner_pipeline
from trainkeel.backends.kauldron.writer import logged_name, memory_writer
from trainkeel.base.errors import RunError, UsageError, did_you_mean
from trainkeel.base.files import write_json
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.engine.evaluation import Evaluation, Scores, key_prefix
from trainkeel.engine.progress import Progress
from trainkeel.safety.evaluator import EvalContext
from trainkeel.stats import Summary
from trainkeel.task import State


class ConfigEvaluation(Evaluation):
    keeps_earlier_metrics = True

    def __init__(self, file: ConfigFile, context: EvalContext) -> None:
        if not file.trainer.evals:
            raise UsageError("The Kauldron config has no evals. Add one to it.")
        self._file, self._session, self._context = file, file.session, context
        self.config, self._writer = file.session.config, memory_writer(file.session)
        self._evaluators = {
            key_prefix(e.name): self._convert(e) for e in file.trainer.evals.values()
        }

    def is_due(self, progress: Progress) -> bool:
        return bool(self._due(progress.step))

    def run(self, state: State, step: int, variant: str = "") -> Scores:
        """Runs the evaluators that are due, or at the end of a run and in eval.py, all."""
        session, scores, kauldron_state = self._session, Scores(), train_state(state, step)
        midway = session.job.kind == "train" and step < (session.config.train.steps or 0)
        for prefix, evaluator in ((midway and self._due(step)) or self._evaluators).items():
            session.activity.enter("evaluation", session.activity.long_grace)
            evaluator.evaluate(kauldron_state, step)
            values = self._writer.take()
            found = self._share_scalars(values, evaluator.name, step)
            if not math.isfinite(found.get("loss", 0.0)):
                raise RunError(f"the loss on the {evaluator.name} set is not finite at step {step}")
            for name, value in found.items():
                scores.metrics[prefix + name] = value if math.isfinite(value) else None
            scores.summaries |= {prefix + k: v for k, v in values.items() if isinstance(v, Summary)}
        scores.better = {key: _direction(key) for key in scores.metrics}
        return scores

    def refuse_missing_monitor(self, progress: Progress) -> None:
        """Evaluators keep their own intervals, so only the last step must have train.monitor."""
        if progress.step == self.config.train.steps and "train.monitor" in self._file.given:
            super().refuse_missing_monitor(progress)

    def check_monitor(self, state: State, hooks_may_log: bool) -> None:
        """Checks the name, if all evaluators declare what they measure."""
        train, known = self.config.train, []
        for prefix, evaluator in self._evaluators.items():
            if not isinstance(evaluator, CheckpointedEvaluator):
                return
            names = ["loss", *(f"losses/{name}" for name in evaluator.losses)]
            names += [logged_name(f"metrics/{name}") for name in evaluator.metrics]
            known += [prefix + name for name in names]
        if not any(f"{train.monitor}/".startswith(f"{name}/") for name in known):
            hint = did_you_mean(train.monitor, known)
            raise UsageError(f"train.monitor={train.monitor} isn't a metric of this config. {hint}")
        self.monitor_mode({train.monitor: _direction(train.monitor)})

    def _due(self, step: int) -> dict[str, kd.evals.EvaluatorBase]:
        return {k: e for k, e in self._evaluators.items() if e.run.should_eval_in_train(step)}

    def _share_scalars(self, values: dict[str, Any], name: str, step: int) -> dict[str, float]:
        """Writes rank 0's result to a file, and returns its scalars on every rank."""

        def keep() -> dict[str, float]:
            numbers = {k: v for k, v in values.items() if not isinstance(v, Summary)}
            path = self._session.path / "evals" / name / str(step) / "result.json"
            with suppress(PermissionError):  # eval.py, on someone else's run
                write_json(path, {"step": step, "metrics": numbers})
            return {k: v for k, v in numbers.items() if isinstance(v, int | float)}

        return rank_zero_call(self._session.peers, f"the results of {name}", keep)

    def _convert(self, evaluator: kd.evals.EvaluatorBase) -> kd.evals.EvaluatorBase:
        file, config, kind = self._file, self.config.evaluator, type(evaluator)
        name = f"evals.{evaluator.name}"
        changes: dict[str, Any] = {"writer": self._writer}
        if type(evaluator.writer) is not type(file.trainer.writer):
            file.announce(f"the writer of {name} gives way to the metric_writer and logger groups.")
        if "evaluator.every" in file.given:
            last = self.config.train.steps
            changes["run"] = kd.evals.EveryNSteps(config.every or last)
        elif not isinstance(evaluator.run, kd.evals.EveryNSteps | kd.evals.Once):
            file.announce(
                f"{name} gets no job of its own: it runs at the last step, and in eval.py."
            )
        if "evaluator.batch_size" in file.given and isinstance(evaluator, kd.evals.Evaluator):
            changes["ds"] = dataclasses.replace(
                inner_pipeline(evaluator.ds), batch_size=config.batch_size
            )

        if not (isinstance(evaluator, CheckpointedEvaluator) or _is_stock(kind)):
            file.announce(
                f"{name} is a {kind.__name__}, and runs as it is: it starts again after a kill, "
                "and counts examples in its own way."
            )
            return dataclasses.replace(evaluator, **changes)
        changes |= {"save_every": config.save_every, "context": self._context}
        changes["timeout"] = self.config.data_readiness.timeout or 0.0
        if _is_stock(kind):
            file.announce(f"{name} runs in trainkeel's evaluator, which counts each example once.")
            fields = dataclasses.fields(kd.evals.Evaluator)
            converted = CheckpointedEvaluator(
                **{f.name: getattr(evaluator, f.name) for f in fields} | changes
            )
        else:
            if evaluator.save_every != config.save_every:
                file.announce(f"{name}.save_every gives way to evaluator.save_every.")
            converted = dataclasses.replace(evaluator, **changes)
        converted.check()
        if converted.keep_remainder:
            _ = converted.restores_remainder  # announces it at start-up
        return converted


def train_state(state: State, step: int) -> kd.train.TrainState:
    """Returns the run's state in Kauldron's form."""
    collections = {**state["model"], **state["collections"]}
    return kd.train.TrainState(
        step=np.asarray(step),
        params=collections.pop("params"),
        collections=collections,
        opt_state=state["optimizer"],
    )


def _is_stock(kind: type) -> bool:
    contrib = "kauldron.contrib.evals.checkpointed_evaluator"
    return kind is kd.evals.Evaluator or kind.__module__ == contrib


def _direction(key: str) -> str | None:
    """Kauldron's metrics don't announce, so only these names are known."""
    if key.endswith("/loss") or "/losses/" in key:
        return "min"
    return "max" if key.endswith("accuracy") else None
