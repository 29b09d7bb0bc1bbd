"""Writing NAME.safetensors, and finding the best step's weights again."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainkeel.base.errors import RunError
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.engine.progress import Progress
from trainkeel.engine.records import Records
from trainkeel.engine.runtime import Runtime
from trainkeel.run import exports
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.weights import export_weights, matching_weights
from trainkeel.task import State

log = logging.getLogger(__name__)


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
            steps = rank_zero_call(runtime.peers, "listing checkpoints", checkpoints.known_steps)
            if step in steps and not checkpoints.damage(step):
                with runtime.arrays.using_weights(own, runtime.arrays.parameters(own)) as state:
                    yield state | checkpoints.restore(step, {"model": state["model"]})
                return
        yield None

    def _publish(self, progress: Progress) -> None:
        while self._records and self._drafts:
            name, (step, draft) = self._drafts.popitem()
            self._records.note_export(name, step, draft, progress)
