"""Saving the position in any Kauldron pipeline, and the drop-in that adds data readiness to it."""

import base64
import logging
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import tensorflow as tf
from kauldron import kd

from trainkeel.backends.jax.distributed import connect
from trainkeel.base import wire
from trainkeel.base.errors import UsageError
from trainkeel.run.weights import digest_weights
from trainkeel.safety.readiness import DataReadiness

log = logging.getLogger(__name__)

INEXACT_RESUME = (
    "The training pipeline gave other batches when it was read again, so this resume isn't "
    "exact. Seed it, or use a Grain pipeline."
)


@dataclass(frozen=True)
class Position:
    count: int  # batches read
    snapshot: bytes | None  # the iterator's own state, when it had read `snapshot_at` batches
    snapshot_at: int
    batch: Any  # the last batch read

    def pack(self) -> dict[str, Any]:
        return vars(self) | {"batch": digest_batch(self.batch)}


class ResumableIterator:
    """Grain and tf.data iterators save their own state. Any other is read again from its start."""

    def __init__(self, pipeline: Iterable[Any]) -> None:
        self._iterator = iterator = iter(pipeline)
        self._grain = isinstance(iterator, kd.data.iters.PyGrainIterator)
        self.can_seek = self._grain or isinstance(iterator, kd.data.iters.TFDataIterator)
        self.count, self._batch = 0, None
        self._snapshot: tuple[bytes | None, int] = None, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._batch = next(self._iterator)
        self.count += 1
        return self._batch

    def position(self, snapshot: bool = True) -> Position:
        """A tf.data snapshot is slow to take, so without `snapshot` the last one is reused."""
        if self._grain or (self.can_seek and snapshot):
            self._snapshot = wire.encode(self._state()), self.count
        return Position(self.count, *self._snapshot, self._batch)

    def seek(self, saved: dict[str, Any]) -> bool:
        """Advances to a packed position. Returns False if the data that it rereads has changed."""
        if saved["snapshot"] is not None:
            self._snapshot = saved["snapshot"], saved["snapshot_at"]
            self._restore(wire.decode(saved["snapshot"]))
            self.count = saved["snapshot_at"]
            if self.count == saved["count"]:
                return True
        while self.count < saved["count"]:
            if next(self, None) is None:
                return False
        return digest_batch(self._batch) == saved["batch"]

    def _state(self) -> Any:
        inner = self._iterator.iter  # type: ignore[attr-defined]
        if self._grain:
            return inner.get_state()
        with tempfile.TemporaryDirectory() as folder:
            tf.train.Checkpoint(iterator=inner).write(f"{folder}/state")
            return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def _restore(self, state: Any) -> None:
        inner = self._iterator.iter  # type: ignore[attr-defined]
        if self._grain:
            inner.set_state(state)
            return
        with tempfile.TemporaryDirectory() as folder:
            for name, content in state.items():
                Path(folder, Path(name).name).write_bytes(content)
            tf.train.Checkpoint(iterator=inner).read(f"{folder}/state").assert_consumed()


def digest_batch(batch: Any) -> str:
    return digest_weights(("", np.asarray(leaf)) for leaf in jax.tree.leaves(batch))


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
        ready = _ReadyIterator(ResumableIterator(self.pipeline), readiness)
        return _CheckpointedIterator(source=self, iter=ready)


class _ReadyIterator:
    """Has the methods through which Grain's checkpoint handler saves an iterator."""

    def __init__(self, batches: ResumableIterator, readiness: DataReadiness) -> None:
        self._batches, self._readiness = batches, readiness

    def __next__(self) -> Any:
        return self._readiness.fetch(self._batches, self._batches.count + 1)

    def get_state(self) -> bytes:
        return base64.b64encode(wire.encode(self._batches.position().pack()))

    def set_state(self, state: bytes) -> None:
        if not self._batches.seek(wire.decode(base64.b64decode(state, validate=True))):
            log.warning(INEXACT_RESUME)

    def start_prefetch(self) -> None:
        """Does nothing, since the next read starts it."""


class _CheckpointedIterator(kd.data.iters.PyGrainIterator):
    def __kd_ocp_restore_post__(self, value: Any) -> Self:
        return self  # restored in place


def inner_pipeline(pipeline: kd.data.Pipeline) -> kd.data.Pipeline:
    """Returns the pipeline without its SafePipeline, for callers that do that job themselves."""
    return pipeline.pipeline if isinstance(pipeline, SafePipeline) else pipeline
