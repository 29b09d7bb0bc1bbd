"""result.json and the attempt's record, kept current by rank 0. Other ranks' calls do nothing."""

from typing import Any

from trainkeel.engine.progress import Progress
from trainkeel.loggers.console import number, table
from trainkeel.remote.mirror import Mirror
from trainkeel.run.attempts import Attempt
from trainkeel.run.folder import RunFolder


class Records:
    def __init__(self, folder: RunFolder, attempt: Attempt | None, mirror: Mirror | None) -> None:
        self._folder, self._attempt, self._mirror = folder, attempt, mirror

    def note_time(self, **fields: Any) -> None:
        if self._attempt:
            self._attempt.update(**fields)

    def note_start(self, progress: Progress, planned_steps: int) -> None:
        fields = {"checkpoint": progress.step or None, "planned_steps": planned_steps}
        if (
            self._attempt
            and progress.evaluation_owed
            and self._folder.result["step"] == progress.step
        ):
            self._folder.update(**fields)  # it may already hold that evaluation, which is newer
        else:
            self.note_progress(progress, **fields)
        self.note_time(from_step=progress.step)

    def note_checkpoint(self, step: int) -> None:
        if self._attempt:
            self._folder.update(checkpoint=step, step=max(step, self._folder.result["step"]))

    def note_progress(self, progress: Progress, **fields: Any) -> None:
        if self._attempt:
            known = {"step": progress.step, "metrics": progress.metrics, "best": progress.best}
            known["metrics_step"] = progress.metrics_step
            self._folder.update(**known, **fields)

    def close(self, progress: Progress, status: str) -> None:
        """The status is written last, so a run never claims success with an upload missing."""
        self.note_progress(progress)
        self.note_time(status=status)
        if self._mirror:
            self._mirror.finish(status)
        self.note_progress(progress, status=status)


def summary(result: dict[str, Any]) -> str:
    """The last evaluation and the best, each under its own step."""
    lines = []
    if metrics := result.get("metrics"):
        step = result.get("metrics_step")
        lines += [
            f"Last evaluation, at step {step}:" if step else "Last evaluation:",
            table(metrics),
        ]
    if best := result.get("best"):
        lines += [f"Best {best['metric']}: {number(best['value'])}, at step {best['step']}."]
    return "\n".join(lines)
