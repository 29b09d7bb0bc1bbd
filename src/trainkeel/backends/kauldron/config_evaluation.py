"""The evaluators of the user's Kauldron config, as a run's evaluation."""

import dataclasses
import math
from contextlib import suppress
from typing import Any

from kauldron import kd

from trainkeel.backends.kauldron.collector import Collector
from trainkeel.backends.kauldron.config_session import ConfigSession
from trainkeel.backends.kauldron.evaluator import CheckpointedEvaluator
from trainkeel.backends.kauldron.pipeline import unwrapped
from trainkeel.base.errors import RunError, UsageError, did_you_mean
from trainkeel.base.files import write_json
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.signals import Agreement
from trainkeel.engine.evaluation import Evaluation
from trainkeel.safety.evaluator import EvalContext
from trainkeel.stats import Summary
from trainkeel.task import State


def collector(session: ConfigSession) -> Collector:
    plain = session.config.metric_writer.target.endswith(".PlainMetricWriter")
    return Collector(peers=session.peers, safe=not plain, workdir=session.path)


class ConfigEvaluation(Evaluation):
    _session: ConfigSession

    def __init__(self, session: ConfigSession, *_: Any) -> None:
        if not session.trainer.evals:
            raise UsageError("The Kauldron config has no evals. Add one to it.")
        self._session, self._collector = session, collector(session)
        agreement = Agreement(session.peers, session.stop)
        self._around = EvalContext(session.activity, lambda: agreement.poll().stop)
        self._evaluators = {_prefix(e.name): self._adopt(e) for e in session.trainer.evals.values()}
        self.summaries: dict[str, Any] = {}  # the last run's, on rank 0

    def due(self, step: int) -> dict[str, kd.evals.EvaluatorBase]:
        return {k: e for k, e in self._evaluators.items() if e.run.should_eval_in_train(step)}

    def run(self, state: State, step: int) -> tuple[dict[str, Any], dict[str, str | None]]:
        """Those that are due. At the end of a run and in eval.py, all."""
        session = self._session
        metrics: dict[str, Any] = {}
        midway = session.job.kind == "train" and step < (session.config.train.steps or 0)
        train_state = session.runtime.train_state(state, step)  # type: ignore[attr-defined]
        self.summaries = {}
        for prefix, evaluator in ((midway and self.due(step)) or self._evaluators).items():
            session.activity.enter("evaluation", session.activity.long_grace)
            evaluator.evaluate(train_state, step)
            found = self._results(evaluator.name, step, prefix)
            if not math.isfinite(found.get("loss", 0.0)):
                raise RunError(f"the loss on the {evaluator.name} set is not finite at step {step}")
            metrics |= {prefix + k: v if math.isfinite(v) else None for k, v in found.items()}
        return metrics, {key: _better(key) for key in metrics}

    def check_monitor(self, state: State) -> None:
        """By name, where the evaluator says what it measures."""
        train, known = self._session.config.train, []
        for prefix, evaluator in self._evaluators.items():
            if not isinstance(evaluator, CheckpointedEvaluator):
                return
            names = ["loss", *(f"losses/{name}" for name in evaluator.losses), *evaluator.metrics]
            known += [prefix + name for name in names]
        if not any(f"{train.monitor}/".startswith(f"{name}/") for name in known):
            hint = did_you_mean(train.monitor, known)
            raise UsageError(f"train.monitor={train.monitor} isn't a metric of this config. {hint}")
        self.monitor_mode({train.monitor: _better(train.monitor)})

    def _results(self, name: str, step: int, prefix: str) -> dict[str, float]:
        """The scalars, on every rank."""
        values = self._collector.take()

        def keep() -> dict[str, float]:
            numbers = {k: v for k, v in values.items() if not isinstance(v, Summary)}
            path = self._session.path / "evals" / name / str(step) / "result.json"
            with suppress(PermissionError):  # eval.py, on someone else's run
                write_json(path, {"step": step, "metrics": numbers})
            return {k: v for k, v in numbers.items() if isinstance(v, int | float)}

        scalars = rank_zero_call(self._session.peers, f"the results of {name}", keep)
        self.summaries |= {prefix + k: v for k, v in values.items() if isinstance(v, Summary)}
        return scalars

    def _adopt(self, evaluator: kd.evals.EvaluatorBase) -> kd.evals.EvaluatorBase:
        session, config, kind = self._session, self._session.config.evaluator, type(evaluator)
        name = f"evals.{evaluator.name}"
        changes: dict[str, Any] = {"writer": self._collector}
        if type(evaluator.writer) is not type(session.trainer.writer):
            session.say(f"the writer of {name} gives way to the metric_writer and logger groups.")
        if "evaluator.every" in session.given:
            last = session.config.train.steps
            changes["run"] = kd.evals.EveryNSteps(config.every or last)
        elif not isinstance(evaluator.run, kd.evals.EveryNSteps | kd.evals.Once):
            session.say(f"{name} gets no job of its own: it runs at the last step, and in eval.py.")
        if "evaluator.batch_size" in session.given and isinstance(evaluator, kd.evals.Evaluator):
            changes["ds"] = dataclasses.replace(
                unwrapped(evaluator.ds), batch_size=config.batch_size
            )

        if not (isinstance(evaluator, CheckpointedEvaluator) or _is_stock(kind)):
            session.say(
                f"{name} is a {kind.__name__}, and runs as it is: it starts again after a kill, "
                "and counts examples in its own way."
            )
            return dataclasses.replace(evaluator, **changes)
        changes |= {"save_every": config.save_every, "surroundings": self._around}
        changes["timeout"] = session.config.data_readiness.timeout or 0.0
        if _is_stock(kind):
            session.say(f"{name} runs in trainkeel's evaluator, which counts each example once.")
            fields = dataclasses.fields(kd.evals.Evaluator)
            adopted = CheckpointedEvaluator(
                **{f.name: getattr(evaluator, f.name) for f in fields} | changes
            )
        else:
            if evaluator.save_every != config.save_every:
                session.say(f"{name}.save_every gives way to evaluator.save_every.")
            adopted = dataclasses.replace(evaluator, **changes)
        adopted.check()
        if adopted.keep_remainder:
            _ = adopted.mends_remainder  # says so now
        return adopted


def _is_stock(kind: type) -> bool:
    contrib = "kauldron.contrib.evals.checkpointed_evaluator"
    return kind is kd.evals.Evaluator or kind.__module__ == contrib


def _prefix(name: str) -> str:
    return "eval/" if name == "eval" else f"eval/{name}/"


def _better(key: str) -> str | None:
    """Kauldron's metrics don't say, so only these names are known."""
    if key.endswith("/loss") or "/losses/" in key:
        return "min"
    return "max" if key.endswith("accuracy") else None
