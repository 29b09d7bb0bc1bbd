"""result.json and the attempt's record, kept current by rank 0. Other ranks' calls do nothing."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeel.base.errors import RunError
from trainkeel.engine.progress import Progress
from trainkeel.loggers.console import number, table
from trainkeel.remote.mirror import Mirror
from trainkeel.run import exports
from trainkeel.run.attempts import Attempt
from trainkeel.run.folder import RunFolder

SCORES = ("metrics", "metrics_step", "best", "final")  # in result.json, as in `Progress`


class Records:
    def __init__(self, folder: RunFolder, attempt: Attempt | None, mirror: Mirror | None) -> None:
        self._folder, self._attempt, self._mirror = folder, attempt, mirror

    def note_time(self, **fields: Any) -> None:
        if self._attempt:
            self._attempt.update(**fields)

    def note_failure(self) -> None:
        with suppress(RunError):  # the folder may be the cause
            self.note_time(status="failed")

    def note_start(self, progress: Progress, planned_steps: int) -> None:
        if self._attempt:
            kept = exports.retire_for_start(self._folder.path, self._folder.result, progress.step)
            fields = {"checkpoint": progress.step or None, "planned_steps": planned_steps}
            self.note_progress(progress, exports=kept, **fields)
        self.note_time(from_step=progress.step)

    def note_checkpoint(self, step: int) -> None:
        if self._attempt:
            self._folder.update(checkpoint=step, step=max(step, self._folder.result["step"]))

    def note_progress(self, progress: Progress, **fields: Any) -> None:
        if not self._attempt:
            return
        result = self._folder.result
        scores = {key: getattr(progress, key) for key in SCORES}
        # The checkpoint is from before its step's evaluation, which the last attempt may have made.
        if progress.evaluation_owed and result.get("metrics_step") == progress.step:
            scores = {key: result.get(key) for key in SCORES} | {"metrics_step": progress.step}
        kept = dict(fields.pop("exports", result.get("exports", {})))
        if "best" in kept and kept["best"]["step"] != (scores["best"] or {}).get("step"):
            exports.retire(self._folder.path, "best")
            del kept["best"]
        self._folder.update(step=progress.step, exports=kept, **scores, **fields)

    def note_export(self, name: str, step: int, draft: Path, progress: Progress) -> None:
        """The file gets its name only now, so that it is never ahead of result.json."""
        file = exports.path_of(self._folder.path, name)
        known = self._folder.result["exports"] | {name: exports.describe(draft, step)}
        self.note_progress(progress, exports=known)
        draft.replace(file)
        if name == "model":
            Path(f"{file}.stale").unlink(missing_ok=True)

    def has(self, name: str) -> bool:
        """Whether NAME.safetensors is as the run wrote it."""
        return exports.is_as_recorded(self._folder.path, name, self._folder.result["exports"])

    def best_without_export(self) -> int | None:
        result = self._folder.result
        return (
            result["best"]["step"] if result["best"] and "best" not in result["exports"] else None
        )

    def close(self, progress: Progress, status: str) -> None:
        """The status is written last, so a run never claims success with an upload missing."""
        self.note_progress(progress)
        self.note_time(status=status)
        if self._mirror:
            self._mirror.finish(status)
        self.note_progress(progress, status=status)


def summary(result: dict[str, Any]) -> str:
    """The last evaluation, the best and the final sets', each under its own step."""
    lines = []
    if metrics := result.get("metrics"):
        step = result.get("metrics_step")
        lines += [
            f"Last evaluation, at step {step}:" if step else "Last evaluation:",
            table(metrics),
        ]
    if best := result.get("best"):
        lines += [f"Best {best['metric']}: {number(best['value'])}, at step {best['step']}."]
    if final := result.get("final"):
        lines += [f"Final sets, with the weights of step {final['step']}:", table(final["metrics"])]
    return "\n".join(lines)
