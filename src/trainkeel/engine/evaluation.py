"""A run's eval sets under its evaluator, for train.py and eval.py alike."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from trainkeel.base.errors import RunError, UsageError, did_you_mean
from trainkeel.base.rng import seed_for_step
from trainkeel.cluster import merging
from trainkeel.cluster.activity import Activity
from trainkeel.config.keys import flatten, has_role
from trainkeel.config.schema import SCORED, Config
from trainkeel.data.batches import Item
from trainkeel.data.feed import EvalFeed
from trainkeel.engine.progress import Progress
from trainkeel.engine.runtime import EvalStep, Runtime
from trainkeel.run.weights import digest_weights
from trainkeel.safety.evaluator import Evaluator, is_column
from trainkeel.stats import Stats, Summary
from trainkeel.task import State


@dataclass
class Scores:
    """One evaluation's results, keyed as in metrics.jsonl."""

    metrics: dict[str, Any] = field(default_factory=dict)  # scalars
    better: dict[str, str | None] = field(default_factory=dict)  # "min" or "max", where known
    summaries: dict[str, Any] = field(default_factory=dict)  # for the loggers only


@dataclass
class Evaluation:
    config: Config
    runtime: Runtime
    activity: Activity
    evaluator: Evaluator
    sets: dict[str, Any]
    identity: dict[str, Any]
    final: "Evaluation | None" = None  # of the sets that training leaves to its end
    keeps_earlier_metrics = False  # as it must where sets are evaluated at different steps

    def for_training(self) -> "Evaluation":
        """Moves `evaluator.final_sets` to `final`, so that they have no say in the best step."""
        names, train = self.config.evaluator.final_sets, self.config.train
        if not names or train.overfit:  # its one batch has replaced all sets
            return self
        if unknown := [name for name in names if name not in self.sets]:
            hint = did_you_mean(unknown[0], self.sets)
            raise UsageError(f"evaluator.final_sets: the data has no set {unknown[0]}. {hint}")
        owners = [name for name in self.sets if train.monitor.startswith(key_prefix(name))]
        others = {name: source for name, source in self.sets.items() if name not in names}
        if not others or max(owners, key=key_prefix, default=None) in names:
            raise UsageError(
                f"train.monitor={train.monitor} chooses the best step during training, so it needs "
                "an eval set that isn't in evaluator.final_sets. Monitor another set."
            )
        final = replace(self, sets={name: self.sets[name] for name in names})
        return replace(self, sets=others, final=final)

    def is_due(self, progress: Progress) -> bool:
        return progress.is_multiple_of(self.config.evaluator.every)

    def run(self, state: State, step: int, variant: str = "") -> Scores:
        """`variant` names weights other than the run's own, as in eval/ema/loss."""
        self.activity.enter("evaluation")
        weights = digest_weights(self.runtime.arrays.weights(state))
        merged: dict[str, Stats] = {}
        summaries: dict[str, Summary] = {}
        with self.runtime.evaluating(state) as eval_step:
            for name, source in self.sets.items():
                label = f"{variant}.{name}" if variant else name
                latest: dict[str, Summary] = {}
                step_on = partial(
                    self._filtered, partial(self.step_on, eval_step, step, name), latest
                )
                merged[name] = self.evaluator.run(
                    step_on, source, weights, label, step, self.identity
                )
                summaries |= {key_prefix(name, variant) + k: v for k, v in latest.items()}
                if bad := merging.non_finite_losses(merged[name]):
                    raise RunError(f"the {bad[0]} on the {label} set is not finite at step {step}")
        scores = _scores(merged, variant)
        scores.summaries |= summaries
        return scores

    def check_monitor(self, state: State, hooks_may_log: bool) -> None:
        """Tries one batch of each set, so that a misspelt train.monitor shows before training."""
        trial, train = {}, self.config.train
        with self.runtime.evaluating(state) as eval_step:
            for name, source in self.sets.items():
                stats = self.step_on(eval_step, 0, name, self.first_item(source), 0)
                trial[name] = merging.gather([stats], self.runtime.peers)[0]
        better = _scores(trial).better
        if hooks_may_log and train.monitor not in better:  # as a hook's eval/ema/loss
            better = _scores(trial, variant=[*train.monitor.split("/"), ""][1]).better
            better |= {train.monitor: None} if train.monitor_mode else {}
        self.monitor_mode(better)

    def refuse_missing_monitor(self, progress: Progress) -> None:
        """For an evaluation after which neither the task nor a hook has given train.monitor."""
        self.monitor_mode(dict.fromkeys(progress.metrics))

    def first_item(self, source: Any) -> Item:
        layout = self.evaluator.layout
        feed = EvalFeed(source, layout, layout.batch_size, None)
        item = next(feed.items(), feed.filler)
        assert item
        return item

    def step_on(self, eval_step: EvalStep, step: int, name: str, item: Item, number: int) -> Stats:
        """Evaluates batch `number` of a set, with random numbers that no other batch has."""
        labels = "evaluation", step, name, number
        seed_for_step(self.config.seed, *labels, self.runtime.rng_rank)
        return eval_step(item.batch, item.index, step, (name, number))

    def monitor_mode(self, better: dict[str, str | None]) -> str:
        train = self.config.train
        if train.monitor not in better:
            hint = did_you_mean(train.monitor, better)
            raise UsageError(
                f"train.monitor={train.monitor} isn't a metric of this task. {hint} For one that a "
                "hook logs in after_evaluation, also set train.monitor_mode."
            )
        if mode := train.monitor_mode or better[train.monitor]:
            return mode
        raise UsageError(f"Is a higher {train.monitor} better? Set train.monitor_mode=max or min.")

    def _filtered(self, step_on: Callable, summaries: dict[str, Summary], *args: Any) -> Stats:
        """Keeps the latest batch's summaries, and drops predictions that weren't asked for."""
        stats = step_on(*args)
        summaries |= merging.summaries(stats)
        if "examples" in stats:  # the evaluator counts under that name
            stats["task_examples"] = stats.pop("examples")
        if self.config.evaluator.predictions:
            return stats
        return {name: stat for name, stat in stats.items() if not is_column(stat)}


def key_prefix(set_name: str, variant: str = "") -> str:
    parts = ["eval", variant, "" if set_name == "eval" else set_name]
    return "".join(f"{part}/" for part in parts if part)


def identity(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide a result, besides the weights, the data and the code."""
    return {key: value for key, value in flatten(config).items() if has_role(key, SCORED)}


def _scores(sets: dict[str, Stats], variant: str = "") -> Scores:
    scores = Scores()
    for set_name, stats in sets.items():
        prefix = key_prefix(set_name, variant)
        for name, stat in stats.items():
            for key, value in merging.report({name: stat}).items():
                if isinstance(value, str | Summary):
                    scores.summaries[prefix + key] = value
                elif np.ndim(value) == 0:  # arrays are in the evaluation's own result.json
                    scores.metrics[prefix + key] = merging.finite_or_none(value)
                    scores.better[prefix + key] = stat.better or ("min" if key == "loss" else None)
    return scores
