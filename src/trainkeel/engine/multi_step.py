"""`train.data_on_device`: the steps from one event of the loop to the next, as one call."""

from typing import Any

import numpy as np

from trainkeel.base import trace
from trainkeel.base.errors import UsageError
from trainkeel.base.tree import leaves
from trainkeel.cluster import merging
from trainkeel.cluster.merging import Stacked
from trainkeel.data.batches import Item
from trainkeel.data.feed import ResidentFeed
from trainkeel.engine.progress import LOSSES_KEPT
from trainkeel.engine.trainer import Trainer
from trainkeel.stats import SKIPPED, Mean, Stat, Summary, Work
from trainkeel.task import State


class MultiStepTrainer(Trainer):
    feed: ResidentFeed

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.peers.size * self.runtime.devices > 1:
            raise UsageError("train.data_on_device is for a job on one device. Set it to false.")
        self._train_steps, self._can_join = self.runtime.cache_dataset(
            self.state, *self.feed.read_whole()
        )

    def next_batch(self, until: int | None = None) -> Item | None:
        if not (item := super().next_batch(until)):
            return None
        head, rest = self.feed.split(item, min(item.steps, self._steps_to_next_event()))
        self.put_back += [rest] if rest.steps else []
        return head

    def _steps_to_next_event(self) -> int:
        config, done = self.config, self.progress.step
        if not self._can_join or trace.is_on() or self.witness.is_open:
            return 1
        periods = [
            config.train.log_every,
            config.checkpointer.every,
            config.checkpointer.keep_every,
            self.pause_at,
        ]
        periods += [config.evaluator.every if self.evaluation else None]
        periods += [getattr(hook.object, "every", 1) for hook in self._stepping]
        before_single = [max(step - done - 1, 1) for step in self.skip_steps if step > done]
        if every := config.train.verify_every:  # such a step is made alone
            before_single += [max(every - done % every - 1, 1)]
        return min([*(every - done % every for every in periods if every), *before_single])

    def _update(self, item: Item, step: int) -> tuple[State, Any]:
        return self._train_steps(self.state, item.batch["rows"], step)

    def _merge_stats(self, unread: list[Any], first_step: int) -> None:
        step = first_step
        for stats in unread:
            if not isinstance(stats, Stacked):
                super()._merge_stats([stats], step)
            elif _is_uneventful(stats := stats.on_host()) and not self.runtime.logs_latest_step:
                self._merge_at_once(stats, step)
            else:
                super()._merge_stats(list(stats.each()), step)
            step += stats.steps if isinstance(stats, Stacked) else 1

    def _merge_at_once(self, stacked: Stacked, step: int) -> None:
        stacked.stats.pop(SKIPPED, None)
        progress, start = self.progress, max(stacked.steps - LOSSES_KEPT, 0)
        progress.window = stacked.merged_into(progress.window)
        if isinstance(work := stacked.only("work").merged_into({}).get("work"), Work):
            self.work = self.work.merge(work)
        progress.bad_steps_in_a_row = 0
        if isinstance(loss := stacked.by_step("loss"), Mean):
            for index in range(start, stacked.steps):
                progress.note_update(step + index, Mean(loss.total[index], loss.weight[index]))
        self._summaries |= merging.summaries(stacked.stats)


def _is_uneventful(stacked: Stacked) -> bool:
    """Whether every step made its update, and gave only stats that are well formed and finite."""
    if stacked.steps == 1:  # it may be the witness, which needs the step's own stats
        return False
    if SKIPPED in stacked.stats and stacked.stats[SKIPPED].value.any():
        return False
    parts = [part for _, part in leaves(stacked.stats) if not isinstance(part, Summary)]
    return all(
        isinstance(part, Stat)
        and all(v is None or np.isfinite(v).all() for v in vars(part).values())
        for part in parts
    )
