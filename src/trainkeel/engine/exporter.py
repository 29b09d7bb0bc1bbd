"""Writing NAME.safetensors, and finding the best step's weights again."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainkeel.base.errors import RunError
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.engine.records import Records
from trainkeel.engine.stepper import Stepper
from trainkeel.run import exports
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.weights import export_weights, matching_weights
from trainkeel.task import State

log = logging.getLogger(__name__)


@dataclass
class Exporter:
    stepper: Stepper
    checkpoints: Checkpoints | None
    records: Records
    folder: Path

    def __post_init__(self) -> None:
        self._start_step, self._lost_step = self.stepper.progress.step, 0

    def export(self, name: str, state: State, step: int) -> None:
        runtime = self.stepper.runtime
        self.stepper.activity.enter("save")
        if bad := runtime.non_finite({"model": state["model"]}):  # a hook may have changed it
            raise RunError(f"{bad[0]} is not finite, so {name}.safetensors wasn't written")
        draft = self.folder / f".{name}.next" if runtime.peers.rank == 0 else None
        export_weights(runtime.weights(state), draft, runtime.safetensors_tag)
        if draft:
            self.records.note_export(name, step, draft, self.stepper.progress)

    def recover_best(self) -> None:
        """Loads another checkpoint into the model for a moment, so it runs only before any step."""
        stepper, checkpoints, peers = self.stepper, self.checkpoints, self.stepper.runtime.peers
        if not checkpoints or not 0 < stepper.progress.step == self._start_step:
            return
        step = rank_zero_call(peers, "checking the exports", self.records.best_without_export)
        if step is None or step == self._lost_step:
            return
        if not self._is_whole(checkpoints, step):
            self._lost_step = step
            if peers.rank == 0:
                log.warning(
                    f"The best step is {step}, and neither its weights nor its checkpoint are "
                    "left. There is no best.safetensors until a later step is better."
                )
            return
        self._load_model(checkpoints, step)
        self.export("best", stepper.state, step)
        self._load_model(checkpoints, self._start_step)
        log.info(f"best.safetensors was made again, from the checkpoint of step {step}.")

    @contextmanager
    def state_at(self, step: int) -> Iterator[State | None]:
        """Lends a state with the model of the last or the best step, or None if that has gone."""
        runtime, own, checkpoints = self.stepper.runtime, self.stepper.state, self.checkpoints
        self.stepper.activity.enter("save")
        name = "best" if step == self.stepper.progress.best_step else "model"
        with runtime.using_weights(own, arrays := runtime.parameters(own)) as state:
            # A checkpoint comes first, since nodes that share no disk can fetch it from a remote.
            if checkpoints and self._is_whole(checkpoints, step):
                yield state | checkpoints.restore(step, {"model": state["model"]})
            elif rank_zero_call(runtime.peers, "the exports", lambda: self.records.has(name)):
                path, aliases = exports.path_of(self.folder, name), runtime.weight_aliases(state)
                yield runtime.load_weights(state, matching_weights(path, arrays, aliases))
            else:
                yield None

    def _is_whole(self, checkpoints: Checkpoints, step: int) -> bool:
        checkpoints.wait()
        steps = rank_zero_call(checkpoints.peers, "listing checkpoints", checkpoints.known_steps)
        return step in steps and not checkpoints.damage(step)

    def _load_model(self, checkpoints: Checkpoints, step: int) -> None:
        state = self.stepper.state
        self.stepper.state = state | checkpoints.restore(step, {"model": state["model"]})


class NoExporter(Exporter):
    def export(self, name: str, state: State, step: int) -> None:
        pass

    def recover_best(self) -> None:
        pass
