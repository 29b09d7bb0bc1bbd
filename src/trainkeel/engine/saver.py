"""When to save, and what goes into a checkpoint."""

import time
from dataclasses import dataclass

from trainkeel.cluster.collective import assert_same
from trainkeel.cluster.peers import CollectiveError
from trainkeel.cluster.signals import Agreement, Decision
from trainkeel.config.schema import Checkpointer
from trainkeel.engine.hooks import Hooks
from trainkeel.engine.stepper import Stepper
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.metrics_file import MetricsFile
from trainkeel.task import State


@dataclass
class Saver:
    stepper: Stepper
    hooks: Hooks
    checkpoints: Checkpoints | None
    metrics_file: MetricsFile | None  # rank 0 has it
    agreement: Agreement
    config: Checkpointer

    def __post_init__(self) -> None:
        self._saved_step, self._saved_at = self.stepper.progress.step, time.monotonic()
        if self.checkpoints:
            self.checkpoints.watch_for_frozen(self._saved_step, self.stepper.state)

    def is_due(self) -> bool:
        progress, config = self.stepper.progress, self.config
        return progress.is_multiple_of(config.every) or progress.is_multiple_of(config.keep_every)

    def poll_stop_or_save(self) -> Decision:
        """Also raises if a save has failed in the background."""
        if self.checkpoints:
            self.checkpoints.check()
        seconds = self.config.every_seconds or float("inf")
        return self.agreement.poll(save=time.monotonic() - self._saved_at > seconds)

    def save(self) -> None:
        """Saves the current step, unless it has been saved already."""
        stepper, progress = self.stepper, self.stepper.progress
        step = progress.step
        if self._saved_step == step:
            return
        stepper.read_stats()
        stepper.activity.enter("save")
        stepper.check_finite()  # so that no checkpoint holds a NaN
        if self.checkpoints:
            if self.metrics_file:
                self.metrics_file.sync()
                progress.logged_bytes = self.metrics_file.size()
            progress.position = stepper.feed.position_to_save()
            progress.hooks, hook_arrays = self.hooks.pack()
            state = stepper.state | hook_arrays
            self._check_replicas(state)
            self.checkpoints.save(step, state, progress.pack(), progress.best_step)
        self._saved_step, self._saved_at = step, time.monotonic()

    def _check_replicas(self, state: State) -> None:
        """A checkpoint keeps one copy of a replicated array, so a resume would lose the others."""
        runtime = self.stepper.runtime
        if runtime.peers.size == 1:
            return
        try:
            assert_same(runtime.peers, "the state", runtime.replica_checksums(state))
        except CollectiveError as error:
            mend = "Whatever isn't sharded must get the same updates on every rank."
            raise CollectiveError(f"{error}. {mend}", error.ranks) from None
