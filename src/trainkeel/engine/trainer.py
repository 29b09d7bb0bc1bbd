"""The training loop: build, restore, then step, log, call hooks, evaluate and save, then finish.

Every rank runs it, and takes each branch at the same step.
"""

import logging
import time
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from trainkeel.base import faults, trace
from trainkeel.base.errors import NotFinite, RunError, Stopped, UsageError
from trainkeel.base.rng import seed_for_building, seed_for_step
from trainkeel.cluster import merging
from trainkeel.cluster.collective import assert_same, rank_zero_call
from trainkeel.cluster.peers import CollectiveError
from trainkeel.cluster.signals import Agreement
from trainkeel.config.build import build
from trainkeel.data.batches import Item
from trainkeel.engine.evaluation import Scores
from trainkeel.engine.hook_state import pack_hooks, restore_for_evaluation, restore_hooks
from trainkeel.engine.hooks import LiveRun, build_hooks, call_hooks
from trainkeel.engine.performance import Performance
from trainkeel.engine.progress import Progress
from trainkeel.engine.records import Exporter, Records
from trainkeel.engine.resume import starting_state
from trainkeel.engine.saved_attributes import SavedAttributes
from trainkeel.engine.verify import Verifier
from trainkeel.engine.witness import Witness
from trainkeel.loggers.console import ProgressBar, number
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import RunFolder
from trainkeel.safety.resumable_pass import one_evaluation
from trainkeel.stats import SKIPPED, Max, Stats, Sum, Summary, Work
from trainkeel.task import State, StepInfo, in_step

if TYPE_CHECKING:
    from trainkeel.engine.parts import Inputs, Parts

log = logging.getLogger(__name__)

MOST_STEPS_UNREAD = 100  # bounds memory, and how late a non-finite loss is noticed
MOST_BAD_STEPS_IN_A_ROW = 10  # that train.on_non_finite=skip passes over
STEPS_WATCHED = 3  # at the start, to tell a cache in an attribute from a counter


class Trainer:
    replaying = False  # whether these steps have been made before, and so export nothing
    replays_best = False  # but for the best weights, which a branch may need again
    pause_at: int | None = None  # a step at which to stop as on a signal, once it is evaluated

    def __init__(
        self, parts: "Parts", inputs: "Inputs", checkpoints: Checkpoints | None, progress: Progress
    ) -> None:
        """Builds all parts, and restores the checkpoint that `progress` is from. Writes nothing."""
        config, runtime, peers = parts.config, parts.runtime, parts.peers
        self.config, self.runtime, self.peers = config, runtime, peers
        self.activity, self.path = parts.session.activity, parts.session.path
        self.checkpoints, self.progress = checkpoints, progress
        data, classes = inputs.data, inputs.spec.num_classes

        self.last_step = parts.steps(data, progress)
        assert_same(peers, "the step to resume from", progress.step)
        if progress.step > self.last_step:
            raise UsageError(
                f"This run is already at step {progress.step}, past the {self.last_step} asked for."
            )
        self.setup = parts.setup(inputs.spec, self.last_step, inputs.microbatches)
        self.task = parts.task(self.setup)
        progress.window = merging.unpack(progress.window)
        self.hooks, self._run = build_hooks(self.task, config), LiveRun(self)
        self.writer, self.readiness = parts.writer(), parts.readiness()
        self.evaluation = parts.evaluation(data, classes) if config.evaluator.target else None
        self.feed = parts.feed(data, progress.position, inputs.microbatches)
        self.records = Records(RunFolder(self.path), None, None)  # it is idle until `begin`
        self.exporter = Exporter(runtime, self.activity, checkpoints, self.path, progress.step)

        # The state may lag behind `progress.step` until `flush` or `read_stats` is called.
        self.state = starting_state(parts, self.task, data, checkpoints, progress)
        self.attributes = SavedAttributes(self.hooks, lambda: self.state)
        if self.evaluation and config.train.monitor != "eval/loss":
            hooks_may_log = any("after_evaluation" in hook.methods for hook in self.hooks)
            self.evaluation.check_monitor(self.state, hooks_may_log)
        if checkpoints and progress.step:
            restore_hooks(self)
        if progress.stopped_by not in [hook.identity for hook in self.hooks]:
            progress.stopped_by = None  # the hook that stopped the run has been changed or removed
        self.witness = Witness(self, parts.session.job.config, inputs)

        self.verifier = None
        if config.train.verify_every:
            self.verifier = Verifier(self, self._update, parts.session.on_gpu)

        self.work = Work()  # in this attempt, as far as the stats have been read
        stats = build("stats", config.stats, peers=peers)
        reporters = [self.task, data.train]
        self.performance = Performance(self, stats, reporters)
        self.bar = ProgressBar(progress.step, self.last_step, shown=False)
        self._agreement = Agreement(peers, parts.session.stop)
        self._stepping = [hook for hook in self.hooks if "after_step" in hook.methods]
        self.skip_steps = config.train.skipped
        self._items: Generator[Item, None, None] | None = None
        self.put_back: list[Item] = []  # items that were read, the next to be used last
        self._unread: list[Any] = []  # the stats of the latest steps, still on the device
        self._summaries: dict[str, Summary] = {}
        self.latest_stats: Stats = {}
        self._start_step = self._read_step = self.saved_step = progress.step
        self._saved_at, self._evaluated_step = time.monotonic(), -1
        self._compiled, self._lr_scale = False, 1.0  # as the latest step used it
        self._logged_twice: set[str] = set()
        self._monitored = False  # whether this evaluation has given train.monitor yet
        self.lr_scale_before_hooks: float | None = None  # set while after_evaluation is called
        self._begin_run: Callable[[], Records] | None = None
        seed_for_building(config.seed, progress.step, peers.data.rank, "reads")

    def train(self, begin_run: Callable[[], Records]) -> str:
        """Returns "finished" or "preempted"."""
        try:
            self.start(begin_run)
            self.evaluate_if_due()  # a step is saved before it is evaluated
            self.take_steps()
            self.finish()
        except Stopped:
            self.begin()
            self.save()
            self.witness.note_before_leaving()
            return "preempted"
        except NotFinite:
            self.begin()
            raise
        finally:
            self._close_batches()
        return "finished"

    def start(self, begin_run: Callable[[], Records]) -> None:
        """Nothing is written before `begin_run`, which waits until the witness has been checked."""
        self._begin_run, self.writer.held = begin_run, []
        if self.checkpoints:
            self.checkpoints.watch_for_frozen(self.progress.step, self.state)
        if not self.witness.is_unchecked:
            self.begin()
        call_hooks(self._run, self.hooks, "on_start")
        self.witness.refuse_lost_objects(self.attributes.after_on_start())
        pack_hooks(self)  # so that state which can't be saved shows at once
        self._trace(None)
        self.witness.check_before_evaluation()

    def begin(self) -> None:
        """Takes over the run folder, once, and writes what has been held back."""
        if not (begin_run := self._begin_run):
            return
        self._begin_run = None
        self.activity.enter("start-up", self.activity.long_grace)
        self.records = begin_run()
        self.writer.release()
        self.bar = ProgressBar(self.saved_step, self.last_step, shown=self.peers.rank == 0)
        if not self.replaying:
            self.exporter.begin(self.records, self.state, self.progress)

    def take_steps(self, until: int | None = None) -> None:
        """A replay ends at the step `until` as a checkpoint has it: not yet evaluated."""
        while not self.stop_reason():
            if self.progress.step == self.pause_at != self.last_step:
                raise Stopped
            if not (item := self.next_batch(until)):
                break
            self.step(item)
            self.after_step(item)
            if self.progress.step != until:
                self.evaluate_if_due()
        self._close_batches()

    # Stepping

    def next_batch(self, until: int | None = None) -> Item | None:
        """None once the last step has been made, or the data has ended."""
        steps = range(self.progress.step + 1, (until or self.last_step) + 1)
        if self.put_back:
            return self.put_back.pop()
        self._items = self._items or self.readiness.watch(self.feed.items(steps), steps.start)
        self.activity.enter("read", self.readiness.timeout)
        if (item := next(self._items, None)) is None and steps:
            self.witness.check(None)
        return item

    def step(self, item: Item) -> None:
        steps = range(self.progress.step + 1, self.progress.step + 1 + item.steps)
        resuming = self.witness.is_unchecked  # then a planted fault waits until the run has begun
        if not resuming:
            self._trip_faults(steps, item)
        if self.witness.is_open:
            self.witness.step(item)
        elif steps.start <= self._start_step + STEPS_WATCHED:
            with self.attributes.watching_step():
                self.make_step(item)
        else:
            self.make_step(item)
        if resuming:
            self._trip_faults(steps, item)

    def make_step(self, item: Item) -> None:
        progress, step = self.progress, self.progress.step + 1
        self._enter_step(step, item)
        if self._lr_scale != progress.lr_scale:
            self._lr_scale = progress.lr_scale
            self.state = self.runtime.scale_lr(self.state, self._lr_scale)
        seed_for_step(self.config.seed, step, self.runtime.rng_rank)
        if step in self.skip_steps:
            self.flush()  # steps that are held back must be consecutive
            stats = {SKIPPED: Max(1)}
        else:
            verifier = self.verifier if step % (self.config.train.verify_every or 1) == 0 else None
            self.state, stats = (verifier.update if verifier else self._update)(item, step)
            self._compiled = True
            self.performance.note_update()
            if self._lr_scale != 1 and not self.runtime.lr_scale.was_read:
                raise RunError(
                    "a hook has set run.lr_scale, which this task ignores. Update with Descent, or "
                    "multiply your learning rate by setup.lr_scale() in each step."
                )
        self.activity.step = progress.step = step + item.steps - 1
        self.feed.position = item.position
        self._unread.append(stats)
        if progress.step - self._read_step >= MOST_STEPS_UNREAD:
            self.read_stats()

    def _update(self, item: Item, step: int) -> tuple[State, Any]:
        return self.runtime.train_step(self.state, item.batch, step, item.index)

    def rewind(self, progress: Progress, position: Any) -> None:
        """Puts the counters back to before the latest step. The caller puts the state back."""
        self.progress, self.feed.position, self._unread, self._summaries = (
            progress,
            position,
            [],
            {},
        )
        self._read_step = self.activity.step = progress.step

    def after_step(self, item: Item) -> None:
        progress, saving = self.progress, self.config.checkpointer
        self.bar.advance(item.steps)
        due = [hook for hook in self._stepping if hook.is_due(progress.step)]
        hook_wants_save = bool(due) and call_hooks(self._run, due, "after_step")
        self._trace(item.batch)
        if self.checkpoints:
            self.checkpoints.check()  # raises if a save has failed in the background
        overdue = time.monotonic() - self._saved_at > (saving.every_seconds or float("inf"))
        decision = self._agreement.poll(save=overdue)  # one rank's signal or clock counts for all
        last = progress.step == self.last_step or bool(self.stop_reason())
        progress.evaluation_owed = self._is_evaluation_due(last)

        if last or progress.is_multiple_of(self.config.train.log_every):
            self.log_window()
        # Saving comes first, so that the best step has a checkpoint, and an evaluation that is cut
        # short continues on the same weights.
        periodic = progress.is_multiple_of(saving.every) or progress.is_multiple_of(
            saving.keep_every
        )
        if progress.evaluation_owed or hook_wants_save or decision.save or periodic:
            self.save()
        if decision.stop and not last:
            raise Stopped

    def stop_reason(self) -> str | None:
        """The reason to finish at this step, if there is one."""
        train, progress = self.config.train, self.progress
        if progress.stopped_by:
            return f"{progress.stopped_by['name']} asked to stop"
        if train.patience is not None and progress.evaluations_since_best >= train.patience:
            return f"{train.monitor} had stopped improving"
        return None

    # Logging

    def flush(self) -> State:
        """Runs any steps that were held back, and returns the state after the latest one."""
        self.state = self.runtime.flush(self.state)
        return self.state

    def read_stats(self) -> None:
        """Waits for every step made so far. Between calls, the host runs a few steps ahead."""
        if not self._unread:
            return
        self.activity.enter("step", self.activity.grace)
        self.flush()
        self._merge_stats(self._unread, first_step=self._read_step + 1)
        self._read_step, self._unread = self.progress.step, []
        self.progress.rates = self._learning_rates()

    def _merge_stats(self, unread: list[Stats], first_step: int) -> None:
        progress = self.progress
        for step, stats in enumerate(merging.gather(unread, self.peers), first_step):
            if SKIPPED in stats and stats.pop(SKIPPED).value:
                stats = self._count_skipped_step(step)
            elif bad := merging.non_finite_losses(stats):
                raise NotFinite(f"the {bad[0]} is not finite at step {step}", step)
            else:
                progress.note_update(step, stats.get("loss"))
            self._add_to_window(stats)
            self.latest_stats = stats
            if isinstance(work := stats.get("work"), Work):
                self.work = self.work.merge(work)
        for stats in unread:
            self._summaries |= merging.summaries(stats)

    def _count_skipped_step(self, step: int) -> Stats:
        if step not in self.skip_steps:
            self.progress.bad_steps_in_a_row = count = self.progress.bad_steps_in_a_row + 1
            if count > MOST_BAD_STEPS_IN_A_ROW:
                raise NotFinite(f"{count} steps in a row weren't finite, up to step {step}", step)
            if self.peers.rank == 0:
                log.warning(f"Step {step} wasn't finite, and made no update.")
        return {"skipped_steps": Sum(1)}

    def _add_to_window(self, stats: Stats) -> None:
        window = self.progress.window
        if self.runtime.logs_latest_step:
            window = {name: stat for name, stat in window.items() if name == "skipped_steps"}
        self.progress.window = merging.merge(window, stats)

    def _window_values(self) -> dict[str, Any]:
        rates = self.progress.rates if self.progress.rates is not None else self._learning_rates()
        return rates | merging.report(self.progress.window) | self._summaries

    def _learning_rates(self) -> dict[str, float]:
        with in_step(StepInfo(None, self.progress.step, None)):
            if (rates := self.runtime.learning_rates(self.state)) is not None:
                return rates
        factor = float(self.setup.schedule(self.progress.step - 1))
        return {"lr": self.config.optimizer.lr * factor * self._lr_scale}

    def log_window(self) -> None:
        """Logs the training stats of the steps since the last such row."""
        progress = self.progress
        if progress.logged_step == progress.step:
            return
        self.read_stats()
        row = {f"train/{name}": value for name, value in self._window_values().items()}
        progress.window, self._summaries = {}, {}
        self.activity.enter("log")
        row |= self.performance.row(progress.step)
        self.log(row)
        progress.logged_step = progress.step
        self.bar.show(progress.step, row)
        self.records.note_time()

    def log(self, values: Mapping[str, Any], from_hook: bool = False) -> None:
        """Logs them at the current step. A key keeps the first value that it got at a step."""
        progress = self.progress
        taken = {key for key, step in progress.logged_keys.items() if step == progress.step}
        for key in (taken & values.keys()) - (self._logged_twice if from_hook else set()):
            if not from_hook:
                raise RunError(f"a hook has logged {key}, which the run logs itself. Rename it.")
            self._logged_twice.add(key)
            log.warning(f"{key} was logged twice at step {progress.step}. The first is kept.")
        self.writer.write(progress.step, {k: v for k, v in values.items() if k not in taken})
        progress.logged_keys = dict.fromkeys([*sorted(taken), *values], progress.step)

    # Evaluating

    def evaluate_if_due(self) -> None:
        if not (self.progress.evaluation_owed and self.evaluation):
            return
        self._monitored = False
        with one_evaluation():
            metrics = self.evaluate(self.state)
            self.progress.evaluation_owed, self._evaluated_step = False, self.progress.step
            self.lr_scale_before_hooks = self.progress.lr_scale
            call_hooks(self._run, self.hooks, "after_evaluation", metrics)
            self.lr_scale_before_hooks = None
        if not self._monitored:
            self.evaluation.refuse_missing_monitor(self.progress)
        self.records.note_progress(self.progress)
        self.exporter.recover_best(self.state, self.progress)

    def evaluate(self, state: State, name: str = "") -> dict[str, Any]:
        """Logs and returns the metrics. `name` is that of a hook's weights, as in eval/ema/loss."""
        if self.evaluation is None:
            return {}
        progress = self.progress
        with one_evaluation():
            scores = self.witness.scores(
                name, partial(self.evaluation.run, state, progress.step, name)
            )
        earlier = progress.metrics if name or self.evaluation.keeps_earlier_metrics else {}
        progress.metrics, progress.metrics_step = earlier | scores.metrics, progress.step
        self._note_if_best(scores, state, name)
        self.log(scores.metrics | scores.summaries)
        shown = {k: number(v) for k, v in scores.metrics.items() if not k.endswith("/examples")}
        log.info("  ".join([f"step {progress.step}", *map(" ".join, shown.items())]))
        return scores.metrics

    def note_logged_metric(self, value: Any) -> None:
        """Takes rank 0's value of `train.monitor`, which a hook has just logged."""
        monitor = self.config.train.monitor
        value = rank_zero_call(self.peers, monitor, lambda: merging.finite_or_none(value))
        self.progress.metrics = self.progress.metrics | {monitor: value}
        self._note_if_best(Scores({monitor: value}, {monitor: None}), self.flush(), "")

    def export(self, name: str, state: State) -> None:
        if not self.replaying or (self.replays_best and name == "best"):
            self.exporter.export(name, state, self.progress.step, self.progress)

    def _is_evaluation_due(self, last: bool) -> bool:
        if self.evaluation is None or self._evaluated_step == self.progress.step:
            return False
        return last or self.evaluation.is_due(self.progress)

    def _note_if_best(self, scores: Scores, state: State, name: str) -> None:
        assert self.evaluation
        monitor = self.config.train.monitor
        if monitor in scores.metrics and not self._monitored:
            self._monitored, mode = True, self.evaluation.monitor_mode(scores.better)
            if self.progress.note_monitored(monitor, mode, scores.metrics[monitor], name):
                self.export("best", state)

    # Saving

    def save(self) -> None:
        """Saves the current step, unless it has been saved already."""
        progress, step = self.progress, self.progress.step
        if self.saved_step == step:
            return
        self.read_stats()
        self.activity.enter("save")
        self.check_finite()  # so that no checkpoint holds a NaN
        if self.checkpoints:
            if self.writer.file:
                progress.logged_bytes, progress.logged_checksum = self.writer.file.sync()
            progress.position = self.feed.position_to_save()
            progress.hooks, hook_arrays = pack_hooks(self)
            state = self.state | hook_arrays
            self._check_replicas(state)
            self.checkpoints.save(step, state, progress.pack(), progress.best_step)
            self.witness.open()
        self.saved_step, self._saved_at = step, time.monotonic()

    def check_finite(self) -> None:
        """Checks the whole state. A rank sees only its own shards, and all must raise together."""
        mine, step = self.runtime.arrays.non_finite(self.state)[:1], self.progress.step
        if names := self.peers.fold("finite", mine, lambda a, b: a or b):
            raise NotFinite(f"{names[0]} is not finite at step {step}", step)

    def _check_replicas(self, state: State) -> None:
        """A checkpoint keeps one copy of a replicated array, so a resume would lose the others."""
        try:
            if self.peers.size > 1:
                assert_same(self.peers, "the state", self.runtime.arrays.replica_checksums(state))
        except CollectiveError as error:
            fix = "Whatever isn't sharded must get the same updates on every rank."
            raise CollectiveError(f"{error}. {fix}", error.ranks) from None

    # Finishing

    def finish(self) -> None:
        """However training ended, its last step is logged, saved, evaluated and exported."""
        self.begin()
        self.log_window()
        self.progress.evaluation_owed = self._is_evaluation_due(last=True)
        self.save()
        self.evaluate_if_due()
        self.export("model", self.state)
        self._evaluate_final_sets()
        call_hooks(self._run, self.hooks, "on_finish")
        self.witness.close()  # so that extending the run keeps its evaluation

    def _evaluate_final_sets(self) -> None:
        """No checkpoint holds the result, so a run that is extended drops it and scores anew."""
        if not (self.evaluation and self.evaluation.final):
            return
        progress, step = self.progress, self.progress.best_step or self.progress.step
        with self.exporter.best_or_last(self.state, progress) as state, one_evaluation():
            if state is None:
                log.warning(f"The weights of step {step} are gone, so no final set is scored.")
                return
            put_back, saved = self.attributes.snapshot(), self.checkpoints
            if step != progress.step and saved and saved.has_whole(step):
                self.attributes.reset_scalars()
                restore_for_evaluation(
                    self.attributes, self.config, self.runtime, state, saved, step
                )
            scores = self.evaluation.final.run(state, step)
            put_back()
        progress.final = {"step": step, "metrics": scores.metrics, "better": scores.better}
        self.log(scores.metrics | scores.summaries | {"final/step": step})
        self.records.note_progress(progress)

    def _enter_step(self, step: int, item: Item) -> None:
        self.activity.step = step
        if item.new_shape or not self._compiled:
            self.activity.enter("compile", self.activity.long_grace)
        else:
            self.activity.enter("step")

    def _trip_faults(self, steps: range, item: Item) -> None:
        if faults.are_planned():
            self._enter_step(steps.start, item)
            for step in steps:
                faults.trip("step", step)

    def _close_batches(self) -> None:
        if self._items:
            self._items.close()
        self._items, self.put_back = None, []

    def _trace(self, batch: Any) -> None:
        """Records for the drill the state as a checkpoint of this step would hold it."""
        if trace.is_on():
            self.read_stats()
            state = self.state | {"run.lr_scale": self.progress.lr_scale}
            trace.record(self.progress.step, state, batch, self.runtime.device_kind)
