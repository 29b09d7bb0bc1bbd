"""The end of an eval set, where the processes' batches differ in size.

Kauldron's metrics needn't take a mask, so padding would be counted. Instead the last rows are
pooled, and evaluated in pieces that fit the devices.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from kauldron import kd

from trainkeel.cluster.peers import Peers


def loses_remainder(pipeline: Any, num_batches: int | None = None) -> bool:
    """Whether the pipeline would drop or pad a last, short batch."""
    if type(pipeline) is kd.data.InMemoryPipeline:
        whole, left = divmod(pipeline.num_examples, pipeline.batch_size)
        # `_slices` doesn't shuffle, so a sample that ends earlier must be the pipeline's own.
        reaches_it = num_batches is None or num_batches > whole
        return pipeline.num_epochs == 1 and left > 0 and reaches_it
    return getattr(pipeline, "batch_drop_remainder", False) not in (False, "keep")


def with_remainder(pipeline: Any) -> Iterable[Any]:
    if type(pipeline) is kd.data.InMemoryPipeline:  # which refuses drop_remainder=False
        return _slices(pipeline)
    return dataclasses.replace(pipeline, batch_drop_remainder=False)


def _slices(pipeline: kd.data.InMemoryPipeline) -> Iterator[Any]:
    size = pipeline.host_batch_size
    for start in range(jax.process_index() * size, pipeline.num_examples, pipeline.batch_size):
        yield _rows(pipeline.examples, start, start + size)


class Rows(NamedTuple):
    """The number of rows in one batch, over all ranks."""

    total: int
    alike: bool  # whether every rank has the same number


def count_rows(batch: Any, peers: Peers, label: str) -> Rows:
    own = 0 if batch is None else max((*np.shape(a), 1)[0] for a in jax.tree.leaves(batch))
    groups = peers.tally(label, own)
    return Rows(sum(group.value * group.size for group in groups), len(groups) == 1)


def place(
    batch: Any, rows: Rows, batch_size: int | None, sharding: NamedSharding, peers: Peers
) -> Iterator[Any]:
    """Yields global batches that hold each row once. `batch` is this rank's, and may be None."""
    axes = jax.tree.leaves(tuple(sharding.spec)[:1])
    parts, total = math.prod(sharding.mesh.shape[axis] for axis in axes), rows.total
    if rows.alike and total % parts == 0:
        yield kd.sharding.device_put(batch, sharding)
        return
    shares = peers.exchange("an eval set's last rows", jax.tree.map(np.asarray, batch))
    pooled = jax.tree.map(lambda *a: np.concatenate(a), *(s for s in shares if s is not None))
    if even := total - total % parts:
        yield _put(_rows(pooled, 0, even), sharding)
    # Each device computes all of these, so a piece is no larger than a device's usual share.
    most = max(1, (batch_size or total) // parts)
    for start in range(even, total, most):
        yield _put(
            _rows(pooled, start, start + most), NamedSharding(sharding.mesh, PartitionSpec())
        )


def _rows(batch: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda array: array[start:stop], batch)


def _put(batch: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), batch
    )
