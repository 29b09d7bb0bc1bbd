"""The training loop. Every rank runs it, and takes each branch at the same step."""

from dataclasses import dataclass

from trainkeel.base.errors import Stopped
from trainkeel.data.batches import Item
from trainkeel.engine.curves import Curves
from trainkeel.engine.hooks import Hooks
from trainkeel.engine.progress import Progress
from trainkeel.engine.saver import Saver
from trainkeel.engine.scorer import Scorer
from trainkeel.engine.stepper import Stepper
from trainkeel.safety.resumable_pass import one_evaluation


@dataclass
class Loop:
    progress: Progress
    stepper: Stepper
    curves: Curves
    saver: Saver
    scorer: Scorer
    hooks: Hooks

    def train(self) -> str:
        """Returns "finished" or "preempted"."""
        try:
            self.hooks.on_start()
            if self.progress.evaluation_owed:  # the last attempt ended after this step's save
                self.evaluate()
            if not self.early_stop():
                self.take_steps()
            self.finish()
        except Stopped:
            self.saver.save()
            return "preempted"
        return "finished"

    def take_steps(self) -> None:
        for item in self.stepper.batches():
            self.stepper.step(item)
            self.after_step(item)
            if self.early_stop():
                break

    def after_step(self, item: Item) -> None:
        progress = self.progress
        self.curves.bar.advance()
        hook_wants_save = self.hooks.after_step(item.batch)
        last = progress.step == self.stepper.last_step or bool(self.early_stop())
        decision = self.saver.poll_stop_or_save()  # one rank's signal or clock counts for all
        progress.evaluation_owed = self.scorer.is_due(last)

        if last or self.curves.is_due():
            self.curves.log_window()
        # Saving comes first, so that the best step has a checkpoint, and an evaluation that is cut
        # short continues on the same weights.
        if progress.evaluation_owed or hook_wants_save or decision.save or self.saver.is_due():
            self.saver.save()
        if decision.stop and not last:
            raise Stopped
        if progress.evaluation_owed:
            self.evaluate()

    def evaluate(self) -> None:
        with one_evaluation():
            self.hooks.after_evaluation(self.scorer.evaluate())

    def finish(self) -> None:
        """However training ended, its last step is logged, saved, evaluated and exported."""
        self.curves.log_window()
        self.progress.evaluation_owed = self.scorer.is_due(last=True)
        self.saver.save()
        if self.progress.evaluation_owed:
            self.evaluate()
        self.scorer.export("model", self.stepper.state)
        self.scorer.evaluate_final_sets()
        self.hooks.on_finish()

    def early_stop(self) -> str | None:
        """The reason to finish at this step, if there is one."""
        if self.progress.stopped_by:
            return f"{self.progress.stopped_by['name']} asked to stop"
        return self.scorer.out_of_patience()
