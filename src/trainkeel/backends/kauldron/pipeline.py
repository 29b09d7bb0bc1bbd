"""The drop-in that gives any Kauldron pipeline data readiness and a saved position."""

import base64
import logging
from dataclasses import dataclass
from typing import Any, Self

from kauldron import kd

from trainkeel.backends.jax.distributed import connect
from trainkeel.backends.kauldron.cursor import Cursor
from trainkeel.base import wire
from trainkeel.base.errors import UsageError
from trainkeel.safety.readiness import DataReadiness

log = logging.getLogger(__name__)

NOT_THE_SAME = (
    "The training pipeline gave other batches when it was read again, so this resume isn't "
    "exact. Seed it, or use a Grain pipeline."
)


@dataclass(frozen=True, kw_only=True)
class SafePipeline(kd.data.Pipeline):
    """No process gets a batch until all have theirs, and a read that fails is raised on all."""

    pipeline: kd.data.Pipeline
    timeout: float = 7200.0  # seconds to wait for another process's batch

    def __post_init__(self) -> None:
        if self.batch_size not in (None, self.pipeline.batch_size):
            raise UsageError(
                f"batch_size={self.batch_size} has no effect on a SafePipeline. Set it on the "
                "pipeline inside, as in train_ds.pipeline.batch_size."
            )
        object.__setattr__(self, "batch_size", self.pipeline.batch_size)

    @property
    def element_spec(self) -> Any:
        return self.pipeline.element_spec

    def __len__(self) -> int:
        return len(self.pipeline)

    def __iter__(self) -> kd.data.iters.Iterator:
        readiness = DataReadiness(connect(self.timeout).fork(), self.timeout)
        return _Iterator(source=self, iter=_Agreed(Cursor(self.pipeline), readiness))


class _Agreed:
    """Has the methods through which Grain's checkpoint handler saves an iterator."""

    def __init__(self, cursor: Cursor, readiness: DataReadiness) -> None:
        self._cursor, self._readiness = cursor, readiness

    def __next__(self) -> Any:
        return self._readiness.fetch(self._cursor, self._cursor.count + 1)

    def get_state(self) -> bytes:
        return base64.b64encode(wire.encode(self._cursor.mark().pack()))

    def set_state(self, state: bytes) -> None:
        if not self._cursor.seek(wire.decode(base64.b64decode(state, validate=True))):
            log.warning(NOT_THE_SAME)

    def start_prefetch(self) -> None:
        """The next read does."""


class _Iterator(kd.data.iters.PyGrainIterator):
    def __kd_ocp_restore_post__(self, value: Any) -> Self:
        return self  # restored in place


def unwrapped(pipeline: kd.data.Pipeline) -> kd.data.Pipeline:
    """For callers that do the same job themselves."""
    return pipeline.pipeline if isinstance(pipeline, SafePipeline) else pipeline
