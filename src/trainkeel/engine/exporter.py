"""Writing NAME.safetensors, and making best.safetensors again when a run has gone back."""

import logging
from dataclasses import dataclass
from pathlib import Path

from trainkeel.base.errors import RunError
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.engine.records import Records
from trainkeel.engine.stepper import Stepper
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.run.weights import export_weights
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
        steps = rank_zero_call(peers, "listing checkpoints", checkpoints.known_steps)
        if step not in steps or checkpoints.damage(step):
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

    def _load_model(self, checkpoints: Checkpoints, step: int) -> None:
        state = self.stepper.state
        self.stepper.state = state | checkpoints.restore(step, {"model": state["model"]})
