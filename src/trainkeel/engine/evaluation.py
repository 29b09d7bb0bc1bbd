"""A run's eval sets under its evaluator, for train.py and eval.py alike."""

import inspect
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from hydra.utils import get_object

from trainkeel.base.errors import RunError, UsageError, did_you_mean
from trainkeel.base.files import checksum
from trainkeel.cluster import merging
from trainkeel.cluster.signals import Agreement
from trainkeel.config.build import build
from trainkeel.config.keys import flatten, has_role
from trainkeel.config.schema import SCORED
from trainkeel.data.feed import EvalFeed
from trainkeel.data.source import Batch, Data
from trainkeel.engine.session import Session
from trainkeel.run.weights import digest_weights
from trainkeel.safety.evaluator import EvalContext, Evaluator
from trainkeel.stats import Loss, Predictions, Stats
from trainkeel.task import State

log = logging.getLogger(__name__)


class Evaluation:
    def __init__(self, session: Session, data: Data, num_classes: int | None) -> None:
        self._session, self._sets = session, data.eval_sets
        if not self._sets:
            raise UsageError("The data has no eval set. Give it one, or set evaluator=none.")
        config = session.config.evaluator
        node = config.model_dump(by_alias=True, exclude={"every", "predictions"}, exclude_none=True)
        agreement = Agreement(session.peers, session.stop)
        self._evaluator: Evaluator = build(
            "evaluator",
            node,
            peers=session.peers,
            folder=session.path / "evals",
            devices=session.runtime.devices,
            readiness=session.build_readiness(),
            surroundings=EvalContext(session.activity, lambda: agreement.poll().stop, num_classes),
        )
        self._identity = _identity(session.job.config)

    def run(self, state: State, step: int) -> tuple[dict[str, Any], dict[str, str | None]]:
        """The scalar metrics, keyed as in metrics.jsonl, and which way is better for each."""
        session = self._session
        session.activity.enter("evaluation")
        weights = digest_weights(session.runtime.weights(state))
        merged = {}
        with session.runtime.evaluating(state) as eval_step:

            def wanted(batch: Batch) -> Stats:
                return self._filter(eval_step(batch))

            for name, source in self._sets.items():
                merged[name] = self._evaluator.run(
                    wanted, source, weights, name, step, self._identity
                )
                if bad := non_finite_losses(merged[name]):
                    raise RunError(f"the {bad[0]} on the {name} set is not finite at step {step}")
        return _scalars(merged)

    def check_monitor(self, state: State) -> None:
        """Tries one batch of each set, so that a misspelt train.monitor shows before training."""
        session, trial = self._session, {}
        with session.runtime.evaluating(state) as eval_step:
            for name, source in self._sets.items():
                layout = self._evaluator.layout
                feed = EvalFeed(source, layout, layout.batch_size, None)
                item = next(feed.items(), feed.filler)
                assert item
                trial[name] = merging.gather([eval_step(item.batch)], session.peers)[0]
        self.monitor_mode(_scalars(trial)[1])

    def monitor_mode(self, better: dict[str, str | None]) -> str:
        train = self._session.config.train
        if train.monitor not in better:
            hint = did_you_mean(train.monitor, better)
            raise UsageError(f"train.monitor={train.monitor} isn't a metric of this task. {hint}")
        if mode := train.monitor_mode or better[train.monitor]:
            return mode
        raise UsageError(f"Is a higher {train.monitor} better? Set train.monitor_mode=max or min.")

    def _filter(self, stats: Stats) -> Stats:
        if self._session.config.evaluator.predictions:
            return stats
        return {name: stat for name, stat in stats.items() if not isinstance(stat, Predictions)}


def non_finite_losses(stats: Stats) -> list[str]:
    losses = {k: s for k, s in stats.items() if k == "loss" or isinstance(s, Loss)}
    return [k for k, s in losses.items() if not all(np.isfinite(v).all() for v in vars(s).values())]


def _scalars(sets: dict[str, Stats]) -> tuple[dict[str, Any], dict[str, str | None]]:
    metrics, better = {}, {}
    for set_name, stats in sets.items():
        prefix = "eval/" if set_name == "eval" else f"eval/{set_name}/"
        for name, stat in stats.items():
            for key, value in stat.report(name).items():
                if np.ndim(value) == 0:  # arrays are in the evaluation's own result.json
                    finite = value is not None and np.isfinite(value)
                    metrics[prefix + key] = np.asarray(value).item() if finite else None
                    better[prefix + key] = stat.better or ("min" if key == "loss" else None)
    return metrics, better


def _identity(config: dict[str, Any]) -> dict[str, Any]:
    """Besides the weights and the data's contents: the settings, and the code that they name."""
    keys = {key: value for key, value in flatten(config).items() if has_role(key, SCORED)}
    code = set()
    for target in (get_object(name) for key, name in keys.items() if key.endswith("._target_")):
        for definition in getattr(target, "__mro__", [target]):
            with suppress(TypeError, OSError):  # built in, or with no file
                code.add(checksum(Path(inspect.getfile(definition))))
    return keys | {"code": sorted(code)}
