"""A job's parts where the model, data and optimizer come from the user's Kauldron config."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from kauldron import kd

from trainkeel.backends.jax.arrays import named
from trainkeel.backends.jax.orbax import OrbaxStore
from trainkeel.backends.kauldron.config_adoption import ConfigFile
from trainkeel.backends.kauldron.config_evaluation import ConfigEvaluation
from trainkeel.backends.kauldron.config_stepper import ConfigLoop, ConfigStepper
from trainkeel.backends.kauldron.pipeline import INEXACT_RESUME, ResumableIterator, inner_pipeline
from trainkeel.base import faults
from trainkeel.base.errors import RunError, UsageError
from trainkeel.data.batches import Item
from trainkeel.data.source import ArraySource, Data, DataSpec
from trainkeel.engine.parts import Parts
from trainkeel.run.checkpoints import Checkpoints
from trainkeel.schedules import Constant

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainerSetup:
    init_state: Callable[[], kd.train.TrainState]
    schedule: Constant  # holds only the length: a change to their schedules shows in the record


class ConfigParts(Parts):
    loop_class = ConfigLoop
    can_go_back = False

    def __init__(self, file: ConfigFile) -> None:
        super().__init__(file.session)
        self._file, self._resumes = file, False

    def data(self, derived: dict[str, Any] | None = None) -> Data:
        """A pipeline has no length or index, so the run records only the form of an example."""
        specs = named({"batch": self._file.trainer.train_ds.element_spec}).items()
        shapes = {name: [1, *(size or 1 for size in spec.shape[1:])] for name, spec in specs}
        example = {name: np.zeros(shapes[name], spec.dtype) for name, spec in specs}
        return Data(ArraySource(example), eval=None)

    def setup(self, spec: DataSpec, steps: int, microbatches: int = 1) -> Any:
        return TrainerSetup(self._init_state, Constant(steps))

    def feed(self, data: Data, position: Any, microbatches: int) -> Any:
        self._resumes = bool(position)
        return PipelineFeed(self._file, position)

    def make_stepper(self, **fields: Any) -> ConfigStepper:
        return ConfigStepper(**fields, session=self.session, own=self._file.trainer)

    def evaluation(self, data: Data, num_classes: int | None) -> ConfigEvaluation:
        return ConfigEvaluation(self._file, self.eval_context(None))

    def checkpoints(self, folder: Path) -> Checkpoints | None:
        """Kauldron lets a step change an array's type, so `init_state` doesn't decide it."""
        checkpoints = super().checkpoints(folder)
        if checkpoints and isinstance(checkpoints.store, OrbaxStore):
            checkpoints.store.keeps_saved_dtypes = True
        return checkpoints

    def _init_state(self) -> kd.train.TrainState:
        """An evaluator may read the optimizer's state, for an EMA, so eval.py restores that too."""
        evaluates = self.session.job.kind == "eval"
        state = self._file.trainer.init_state(
            skip_transforms=self._resumes or evaluates,
            skip_optimizer=evaluates and self.config.checkpointer.store is None,
        )
        if int(state.step):
            raise UsageError("cfg.init_transform sets the step, but a new run starts from step 0.")
        return state


class PipelineFeed:
    """As `TrainFeed`. A saved position is each rank's mark."""

    def __init__(self, file: ConfigFile, saved: Any) -> None:
        self._peers, self._saved = file.session.peers, saved
        self._save_every = file.session.config.checkpointer.every
        if saved and len(saved) != self._peers.size:
            raise UsageError(
                f"A Kauldron pipeline divides its data by process, and this run had {len(saved)}. "
                "Continue with as many, or start a new run with run.init_from."
            )
        pipeline = inner_pipeline(file.trainer.train_ds)
        self._cursor = ResumableIterator(pipeline)
        self.position = self._cursor.position(snapshot=False)
        if not self._cursor.can_seek:
            file.say(
                f"train_ds, a {type(pipeline).__name__}, doesn't save its position. A resume reads "
                "it again up to that step, and is exact only if it gives the same batches."
            )

    def items(self, steps: range) -> Iterator[Item]:
        if steps and self._saved and not self._cursor.seek(self._saved[self._peers.rank]):
            log.warning(INEXACT_RESUME)
        for step in steps:
            faults.trip("read", step)
            if (batch := next(self._cursor, None)) is None:
                raise RunError(
                    f"train_ds ran out after {step - 1} batches. Raise its num_epochs, or lower "
                    "train.steps."
                )
            saved = self._save_every is not None and step % self._save_every == 0
            yield Item(batch, self._cursor.position(snapshot=saved))

    def position_to_save(self) -> Any:
        return self._peers.collect("the position in train_ds", self.position.pack())
