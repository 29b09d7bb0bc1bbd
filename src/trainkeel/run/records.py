"""result.json and the attempt's record, kept current by rank 0. Other ranks' calls do nothing."""

from typing import Any

from trainkeel.progress import Progress
from trainkeel.run.attempts import Attempt
from trainkeel.run.folder import RunFolder


class Records:
    def __init__(self, folder: RunFolder, attempt: Attempt | None) -> None:
        self._folder, self._attempt = folder, attempt

    def note_time(self, **fields: Any) -> None:
        if self._attempt:
            self._attempt.update(**fields)

    def note_checkpoint(self, step: int) -> None:
        if self._attempt:
            self._folder.update(checkpoint=step, step=max(step, self._folder.result["step"]))

    def note_progress(self, progress: Progress, **fields: Any) -> None:
        if self._attempt:
            known = {"step": progress.step, "metrics": progress.metrics, "best": progress.best}
            self._folder.update(**known, **fields)
