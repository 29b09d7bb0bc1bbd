"""result.json, the attempt's record and NAME.safetensors, kept current by rank 0."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainkeel.base.errors import RunError
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.engine.progress import Progress
from trainkeel.engine.runtime import Runtime
from trainkeel.loggers.console import number, table
from trainkeel.remote.mirror import Mirror
from trainkeel.run import exports
from trainkeel.run.attempts import Attempt
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.folder import RunFolder
from trainkeel.run.weights import export_weights, matching_weights
from trainkeel.task import State

log = logging.getLogger(__name__)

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
            self._folder.result.pop("trusted_step", None)  # later checkpoints have been set aside
            self.note_progress(progress, exports=kept, **fields)
        self.note_time(from_step=progress.step)

    def note_checkpoint(self, step: int) -> None:
        if self._attempt:
            self._attempt.checkpoints.append(step)
            self._folder.update(checkpoint=step, step=max(step, self._folder.result["step"]))

    def note_untrusted(self, after: int, checkpoint: int) -> None:
        """The remote may keep later checkpoints, which the next attempt then sets aside."""
        if self._attempt:
            self._folder.update(trusted_step=after, checkpoint=checkpoint or None)
        if self._mirror:
            self._mirror.finish("failed")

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


class Exporter:
    def __init__(
        self,
        runtime: Runtime,
        activity: Activity,
        checkpoints: Checkpoints | None,
        folder: Path,
        step: int,
    ) -> None:
        """`step` is the one that this attempt starts from."""
        self._runtime, self._activity, self._checkpoints = runtime, activity, checkpoints
        self._folder, self._start_step, self._lost_step = folder, step, 0
        self._records: Records | None = None  # from `begin` on
        self._drafts: dict[str, tuple[int, Path]] = {}  # written, and not yet given their names

    def begin(self, records: Records, state: State, progress: Progress) -> None:
        self._records = records
        self._publish(progress)
        records.note_progress(progress)
        self.recover_best(state, progress)

    def discard_drafts(self) -> None:
        for _, draft in self._drafts.values():
            draft.unlink(missing_ok=True)

    def export(self, name: str, state: State, step: int, progress: Progress) -> None:
        runtime = self._runtime
        self._activity.enter("save")
        if bad := runtime.arrays.non_finite(
            {"model": state["model"]}
        ):  # a hook may have changed it
            raise RunError(f"{bad[0]} is not finite, so {name}.safetensors wasn't written")
        draft = self._folder / f".{name}.next" if runtime.peers.rank == 0 else None
        export_weights(runtime.arrays.weights(state), draft, runtime.arrays.safetensors_tag)
        if draft:
            self._drafts[name] = step, draft
        self._publish(progress)

    def recover_best(self, state: State, progress: Progress) -> None:
        """Writes best.safetensors again, where a resume has gone back to before a better step."""
        records, peers = self._records, self._runtime.peers
        if not (records and self._start_step and progress.step <= self._start_step + 1):
            return
        step = rank_zero_call(peers, "checking the exports", records.best_without_export)
        if step is None or step == self._lost_step:
            return
        is_own_model = not (progress.best or {}).get("weights")
        with self._from_checkpoint(state, step if is_own_model else None) as restored:
            if restored:
                self.export("best", restored, step, progress)
                log.info(f"best.safetensors was made again, from the checkpoint of step {step}.")
                return
        self._lost_step = step
        if peers.rank == 0:
            log.warning(
                f"The best step is {step}, and its weights are gone. There is no best.safetensors "
                "until a later step is better."
            )

    @contextmanager
    def best_or_last(self, own: State, progress: Progress) -> Iterator[State | None]:
        """Gives a state with the best weights, or with the last. None means that they are gone."""
        runtime, records, name = self._runtime, self._records, "best" if progress.best else "model"
        assert records
        self._activity.enter("save")
        step = None if (progress.best or {}).get("weights") else progress.best_step or progress.step
        # A checkpoint comes first, since nodes that share no disk can fetch it from a remote.
        with self._from_checkpoint(own, step) as state:
            if state or not rank_zero_call(runtime.peers, "the exports", lambda: records.has(name)):
                yield state
                return
        path, aliases = exports.path_of(self._folder, name), runtime.arrays.weight_aliases(own)
        with runtime.arrays.using_weights(own, arrays := runtime.arrays.parameters(own)) as state:
            yield runtime.arrays.load_weights(state, matching_weights(path, arrays, aliases))

    @contextmanager
    def _from_checkpoint(self, own: State, step: int | None) -> Iterator[State | None]:
        runtime, checkpoints = self._runtime, self._checkpoints
        if checkpoints and step:
            checkpoints.wait()
            if checkpoints.has_whole(step):
                with runtime.arrays.using_weights(own, runtime.arrays.parameters(own)) as state:
                    yield state | checkpoints.restore(step, {"model": state["model"]})
                return
        yield None

    def _publish(self, progress: Progress) -> None:
        while self._records and self._drafts:
            name, (step, draft) = self._drafts.popitem()
            self._records.note_export(name, step, draft, progress)
