"""A position in any Kauldron pipeline, as plain data."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from kauldron import kd

from trainkeel.base import wire
from trainkeel.run.weights import digest_weights


@dataclass(frozen=True)
class Mark:
    count: int  # batches read
    snapshot: bytes | None  # the iterator's own state, when it had read `snapshot_at` batches
    snapshot_at: int
    batch: Any  # the last batch read

    def pack(self) -> dict[str, Any]:
        return vars(self) | {"batch": digest_batch(self.batch)}


class Cursor:
    """Grain and tf.data iterators save their own state. Any other is read again from its start."""

    def __init__(self, pipeline: Iterable[Any]) -> None:
        self._iterator = iterator = iter(pipeline)
        self._grain = isinstance(iterator, kd.data.iters.PyGrainIterator)
        self.seeks = self._grain or isinstance(iterator, kd.data.iters.TFDataIterator)
        self.count, self._batch = 0, None
        self._snapshot: tuple[bytes | None, int] = None, 0

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        self._batch = next(self._iterator)
        self.count += 1
        return self._batch

    def mark(self, thorough: bool = True) -> Mark:
        """A tf.data snapshot is slow to take, so the last one is reused unless `thorough`."""
        if self._grain or (self.seeks and thorough):
            self._snapshot = wire.encode(self._state()), self.count
        return Mark(self.count, *self._snapshot, self._batch)

    def seek(self, mark: dict[str, Any]) -> bool:
        """Advances to a packed mark. Returns False if the data that it reads again has changed."""
        if mark["snapshot"] is not None:
            self._snapshot = mark["snapshot"], mark["snapshot_at"]
            self._restore(wire.decode(mark["snapshot"]))
            self.count = mark["snapshot_at"]
            if self.count == mark["count"]:
                return True
        while self.count < mark["count"]:
            if next(self, None) is None:
                return False
        return digest_batch(self._batch) == mark["batch"]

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
