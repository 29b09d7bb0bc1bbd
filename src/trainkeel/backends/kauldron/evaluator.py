"""The checkpointed evaluator, as a Kauldron evaluator."""

import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.experimental import checkify
from jax.sharding import NamedSharding, PartitionSpec
from kauldron import kd

from trainkeel.backends.jax.arrays import named
from trainkeel.backends.jax.distributed import connect
from trainkeel.backends.kauldron.pipeline import ResumableIterator, digest_batch, inner_pipeline
from trainkeel.backends.kauldron.writer import gather_local
from trainkeel.base import wire
from trainkeel.base.errors import UsageError
from trainkeel.base.files import check_guards
from trainkeel.base.tree import children as container_children
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.run.weights import digest_weights
from trainkeel.safety.resumable_pass import EvalContext, ResumablePass, when_complete

log = logging.getLogger(__name__)

SECONDS_TO_COMPILE = 1800.0  # a rank waits at least this long for the others
PROGRESS_FORMAT = 1


class EvalBatch(NamedTuple):
    local: Any  # this rank's part, or None if its data has ended
    rows: int  # over all ranks
    is_even: bool  # whether every rank has the same number of rows


class CheckpointedEvaluator(kd.evals.Evaluator):
    """Counts each example once, and continues after a kill.

    A change of the step, the weights, the settings, the first batch or your code starts it again.
    """

    save_every: int | None = 50  # in batches; with None, progress isn't saved
    keep_remainder: bool = True  # counts a last, short batch that the pipeline would drop or pad
    timeout: float = 7200.0  # seconds to wait for another process
    context: EvalContext = dataclasses.field(default_factory=EvalContext, repr=False)

    def evaluate(self, state: kd.train.TrainState, step: int) -> kd.train.AuxiliariesState:
        self._assert_root_cfg_resolved()
        if self.discard_opt:
            state = state.replace(opt_state=None)
        state = self.init_transform.transform(state)
        with jax.transfer_guard("allow"):
            evaluation = _EvaluationPass(self, state, step)
            evaluation.run()
        when_complete(evaluation.drop_progress)
        aux = evaluation.merged
        if jax.process_index() == 0:
            self.writer.write_scalars(step, {"examples": evaluation.examples})
        self.writer.write_step_metrics(step=step, aux=aux, schedules={}, log_summaries=True)
        return aux

    def check(self) -> None:
        """Raises for settings that can't work."""
        repeats = getattr(inner_pipeline(self.ds), "num_epochs", 1) is None
        if self.num_batches is None and repeats:
            raise UsageError(
                f"The data of evaluator {self.name} never ends. Give its pipeline num_epochs=1, or "
                "the evaluator num_batches."
            )
        if self.num_batches is None and self.cache:
            raise UsageError(f"Evaluator {self.name} can only cache if num_batches is set.")

    @cached_property
    def restores_remainder(self) -> bool:
        ds = inner_pipeline(self.ds)
        restores = self.keep_remainder and _loses_remainder(ds, self.num_batches)
        if restores and jax.process_index() == 0:
            log.info(
                f"Evaluator {self.name} keeps a last, short batch, which its pipeline would drop "
                "or pad."
            )
        return restores

    @cached_property
    def settings(self) -> str:
        """Returns what decides the result besides the weights, as the same text in every run."""
        ds = inner_pipeline(self.ds)
        parts = [type(self), self.num_batches, self.keep_remainder, self.base_cfg.seed, type(ds)]
        parts += [self.losses, self.metrics, self.summaries, self.model, self.model_method]
        ours = {field.name for field in dataclasses.fields(CheckpointedEvaluator)}
        added = (f.name for f in dataclasses.fields(self) if f.repr and f.name not in ours)
        parts += [getattr(self, name) for name in added]  # the fields that a subclass adds
        parts.append(_length(ds))
        for value in (getattr(ds, field.name) for field in dataclasses.fields(ds) if field.repr):
            is_data = isinstance(value, Sized) and not isinstance(value, str) and len(value) > 100
            parts.append(len(value) if is_data else value)
        return re.sub(r"0x[0-9a-f]{6,}", "", repr(parts))

    def batches(self) -> Iterable[Any]:
        """Returns this process's batches, on the host."""
        return self._cached if self.cache else self._read()

    @cached_property
    def _cached(self) -> list[Any]:
        return list(itertools.islice(self._read(), self.num_batches))

    def _read(self) -> Iterable[Any]:
        ds = inner_pipeline(self.ds)
        if not self.restores_remainder:
            return ds
        if type(ds) is kd.data.InMemoryPipeline:  # which refuses drop_remainder=False
            return _in_memory_batches(ds)
        return dataclasses.replace(ds, batch_drop_remainder=False)


class _EvaluationPass(ResumablePass):
    """One evaluation. All ranks make the same calls, whichever of them still has data."""

    most_unmerged = 4  # a summary's state can be as large as its batch

    def __init__(self, owner: CheckpointedEvaluator, state: Any, step: int) -> None:
        owner.check()
        peers = connect(max(owner.timeout, SECONDS_TO_COMPILE))
        super().__init__(owner.name, peers, owner.context, owner.save_every, owner.timeout)
        self.evaluator, self.state, self.keeps_progress = owner, state, bool(owner.save_every)
        self.merged: Any = None
        self._template: Any = None  # a state whose classes the saved values go back into
        self._positions: list[Any] = []  # each rank's saved position, on rank 0
        self._start()
        if self.keeps_progress:
            key = self._key(step, first_batch=self._first.local)
            folder = epath.Path(owner.base_cfg.workdir) / "evals" / self.name
            self._files = ProgressFiles(folder / f"{step}-{key[:12]}", key)

    def read(self) -> Generator[EvalBatch, None, None]:
        batch = self._first if self.batches == 0 else self._next()
        while batch:
            yield batch
            batch = self._next()

    def has_new_shape(self, batch: EvalBatch) -> bool:
        return batch.rows != self.evaluator.ds.batch_size

    def step(self, batch: EvalBatch) -> Iterator[Any]:
        evaluator = self.evaluator
        self.examples += batch.rows
        sharding = evaluator.base_cfg.sharding.batch
        number = kd.sharding.device_put(self.batches, kd.sharding.REPLICATED)
        for piece in _global_batches(batch, evaluator.ds.batch_size, sharding, self.peers):
            yield evaluator.step(step_nr=number, state=self.state, batch=piece)

    def merge(self, outputs: list[Any]) -> None:
        for aux in gather_local(outputs, self.peers):
            if aux.error is not None:
                checkify.check_error(aux.error)
            self.merged = self.merged | aux.replace(error=None)
        if self.keeps_progress and self._template is None:
            self._template = self.merged | self.merged

    def save(self, progress: dict[str, Any]) -> None:
        try:
            aux = pack_state(self.merged, self._template)
            wire.encode(aux)
        except TypeError as error:
            log.warning(f"The evaluation of {self.name} can't be saved: in a metric, {error}.")
            self.keeps_progress = False
            return
        label, snapshot = f"saving the evaluation of {self.name}", not progress["finished"]
        own = collective_call(self.peers, label, lambda: self.iterator.position(snapshot).pack())
        positions = self.peers.collect(label, own)
        saved = progress | {"examples": self.examples, "aux": aux, "marks": positions}
        rank_zero_call(self.peers, label, lambda: self._files.save(saved))

    def drop_progress(self) -> None:
        if self.evaluator.save_every and self.peers.rank == 0:
            self._files.save(None)

    def load(self) -> dict[str, Any] | None:
        if saved := self._files.load():
            self._positions = saved.pop("marks")  # they can be large, so a rank gets only its own
        return saved

    def restore(self, saved: dict[str, Any]) -> bool:
        self.count(self._first)  # to learn the classes of the metrics' states
        if not (saved["finished"] or self._seek()):
            log.warning(f"The data of {self.name} has changed, so its evaluation starts again.")
            self._start()
            return False
        self.examples, self.merged = saved["examples"], unpack_state(saved["aux"], self._template)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self.merged.loss_states)):
            self._start()  # it has failed, and the cause may have been fixed
            return False
        return True

    def _start(self) -> None:
        """Clears the totals, opens the data and reads its first batch."""
        self.batches = self.examples = 0
        self.merged = None
        self.context.activity.enter("evaluation", self.timeout)
        label, batches = f"opening the data of {self.name}", self.evaluator.batches
        self.iterator = collective_call(self.peers, label, lambda: ResumableIterator(batches()))
        if not (first := self._next()):
            raise UsageError(f"The data of evaluator {self.name} is empty. Check its pipeline.")
        self._first: EvalBatch = first

    def _next(self) -> EvalBatch | None:
        """Returns None when the data has ended on all ranks."""
        if self.batches == self.evaluator.num_batches:
            return None
        label = f"reading {self.name} batch {self.batches + 1}"
        local = collective_call(self.peers, label, lambda: next(self.iterator, None))
        own = max(((*np.shape(array), 1)[0] for array in jax.tree.leaves(local)), default=0)
        groups = self.peers.tally(label, own)
        rows = sum(group.value * group.size for group in groups)
        return EvalBatch(local, rows, is_even=len(groups) == 1) if rows else None

    def _seek(self) -> bool:
        """Moves each rank to its saved position, and returns whether all found the same data."""
        self.context.activity.enter("evaluation", self.timeout)
        label = f"finding the position in {self.name}"
        position = self.peers.scatter(label, self._positions)
        same = collective_call(self.peers, label, lambda: self.iterator.seek(position))
        return self.peers.fold(label, same, lambda a, b: a and b)

    def _key(self, step: int, first_batch: Any) -> str:
        """Each rank hashes only the shards that it holds, which is slow for a large model."""
        self.context.activity.enter("evaluation", self.context.activity.long_grace)
        weights = digest_weights(_own_shards([self.state.params, self.state.collections]))
        mine = wire.digest([step, self.evaluator.settings, weights, digest_batch(first_batch)])
        everyone = self.peers.collect(label := f"the key of {self.name}", mine)
        return rank_zero_call(self.peers, label, lambda: wire.digest(everyone))


def _length(ds: kd.data.Pipeline) -> int | None:
    """Returns the number of examples, if the pipeline knows it."""
    if isinstance(ds, kd.data.InMemoryPipeline):
        return ds.num_examples
    source = getattr(ds, "data_source", None)
    return len(source) if isinstance(source, Sized) else None


def _own_shards(tree: Any) -> Iterator[tuple[str, np.ndarray]]:
    for name, array in named(tree).items():
        if not isinstance(array, jax.Array):
            yield name, np.asarray(array)
        elif not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            shards = (shard for shard in array.addressable_shards if shard.replica_id == 0)
            yield from ((name, np.asarray(shard.data)) for shard in shards)


def _loses_remainder(pipeline: Any, num_batches: int | None) -> bool:
    """Returns whether the pipeline would drop or pad a last, short batch."""
    if type(pipeline) is kd.data.InMemoryPipeline:
        whole, left = divmod(pipeline.num_examples, pipeline.batch_size)
        # Our own batches aren't shuffled, so a sample that ends earlier must be the pipeline's.
        reaches_it = num_batches is None or num_batches > whole
        return pipeline.num_epochs == 1 and left > 0 and reaches_it
    return getattr(pipeline, "batch_drop_remainder", False) not in (False, "keep")


def _in_memory_batches(pipeline: kd.data.InMemoryPipeline) -> Iterator[Any]:
    size = pipeline.host_batch_size
    for start in range(jax.process_index() * size, pipeline.num_examples, pipeline.batch_size):
        yield _take_rows(pipeline.examples, slice(start, start + size))


def _global_batches(
    batch: EvalBatch, batch_size: int | None, sharding: NamedSharding, peers: Peers
) -> Iterator[Any]:
    """Yields global batches that hold each row once.

    Kauldron's metrics needn't take a mask, so padding would be counted. The last, uneven rows are
    instead pooled, and evaluated in pieces that fit the devices.
    """
    axes = jax.tree.leaves(tuple(sharding.spec)[:1])
    parts, total = math.prod(sharding.mesh.shape[axis] for axis in axes), batch.rows
    if batch.is_even and total % parts == 0:
        yield kd.sharding.device_put(batch.local, sharding)
        return
    pooled = _pool_rows(batch.local, total, sharding.mesh, peers)
    if even := total - total % parts:
        yield _piece(pooled, 0, even, sharding)
    # Each device computes all of these, so a piece is no larger than a device's usual share.
    most = max(1, (batch_size or total) // parts)
    whole = NamedSharding(sharding.mesh, PartitionSpec())
    for start in range(even, total, most):
        yield _piece(pooled, start, min(most, total - start), whole)


def _pool_rows(batch: Any, total: int, mesh: Any, peers: Peers) -> Any:
    """Returns all ranks' rows, padded. Rank 0 sends each rank only what its devices hold."""
    label, length = "an eval set's last rows", total + -total % mesh.size
    by_row = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    shares, by_rank = peers.collect(label, jax.tree.map(np.asarray, batch)), []
    if peers.rank == 0:
        rows = jax.tree.map(lambda *a: np.concatenate(a), *(s for s in shares if s is not None))
        places: list[list[int]] = [[] for _ in shares]
        for device, (part,) in by_row.devices_indices_map((length,)).items():
            places[device.process_index] += range(length)[part]
        by_rank = [_take_rows(rows, np.sort(own) % total) for own in places]
    return jax.make_array_from_process_local_data(by_row, peers.scatter(label, by_rank))


def _piece(pooled: Any, start: int, size: int, sharding: NamedSharding) -> Any:
    first = kd.sharding.device_put(start, NamedSharding(sharding.mesh, PartitionSpec()))
    return jax.jit(_slice_rows, static_argnums=2, out_shardings=sharding)(pooled, first, size)


def _slice_rows(batch: Any, start: jax.Array, size: int) -> Any:
    return jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), batch)


def _take_rows(batch: Any, index: slice | np.ndarray) -> Any:
    return jax.tree.map(lambda array: array[index], batch)


class ProgressFiles:
    """Writes two checksummed files in turn, so that a kill during one write spares the other."""

    def __init__(self, folder: epath.Path, key: str) -> None:
        self._folder, self._key, self._saves = folder, key, 0

    def load(self) -> dict[str, Any] | None:
        valid = []
        for path in filter(lambda path: path.exists(), map(self._path, range(2))):
            if (saved := wire.unseal(path.read_bytes())) is None:
                log.warning(f"{path} is damaged, so the batches that it covered are redone.")
            elif (saved["format"], saved["key"]) == (PROGRESS_FORMAT, self._key):
                valid.append(saved)
        if not valid:
            return None
        newest = max(valid, key=lambda saved: saved["number"])
        self._saves = newest["number"] + 1
        return newest["progress"]

    def save(self, progress: dict[str, Any] | None) -> None:
        """Saving None drops the progress."""
        where = {"format": PROGRESS_FORMAT, "key": self._key, "number": self._saves}
        check_guards(Path(self._folder))
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._path(self._saves).write_bytes(wire.seal(where | {"progress": progress}))
        except PermissionError:
            if not self._saves:
                log.warning(f"{self._folder} is read-only, so this evaluation isn't kept.")
        self._saves += 1

    def _path(self, number: int) -> epath.Path:
        return self._folder / f"progress-{number % 2}.msgpack"


def pack_state(value: Any, template: Any) -> list:
    """Returns a metric state's values as plain data, so that nothing is pickled.

    The classes come from `template`, which is any merged state of the same metrics. Raises
    TypeError for an object that isn't plain data and differs from its counterpart there.
    """
    if isinstance(value, jax.Array):
        return ["device", np.asarray(value)]
    if value is None or isinstance(value, np.ndarray | np.generic | int | float | str | bytes):
        return ["plain", value]
    if (children := _children(value)) is not None and type(value) is type(template):
        packed = {key: pack_state(child, _child(template, key)) for key, child in children.items()}
        return ["branch", packed]
    if type(value) is type(template) and value == template:
        return ["same", None]
    raise TypeError(f"a {type(value).__name__} isn't made of arrays, numbers or text")


def unpack_state(packed: list, template: Any) -> Any:
    kind, content = packed
    if kind == "same":
        return template
    if kind != "branch":
        return jnp.asarray(content) if kind == "device" else content
    children = {key: unpack_state(child, _child(template, key)) for key, child in content.items()}
    if dataclasses.is_dataclass(template):
        return dataclasses.replace(template, **children)  # type: ignore[type-var]
    if isinstance(template, dict):
        emptied = template.copy()  # keeps what a defaultdict or a Counter is
        emptied.clear()
        emptied.update(children)
        return emptied
    if isinstance(template, Mapping):
        return type(template)(children)  # type: ignore[call-arg]
    if isinstance(template, list | tuple):
        return getattr(template, "_make", type(template))(children.values())  # _make: a named tuple
    return jax.tree.structure(template).unflatten(children.values())


def _children(value: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [f.name for f in dataclasses.fields(value) if f.init and f.name != "parent"]
        return {name: getattr(value, name) for name in names}
    if (children := container_children(value)) is not None:
        return children
    leaves = jax.tree.leaves(value)
    return None if len(leaves) == 1 and leaves[0] is value else dict(enumerate(leaves))


def _child(template: Any, key: Any) -> Any:
    """Collections grow as states merge, and a new entry is then like the first."""
    children = _children(template) or {}
    return children[key] if key in children else next(iter(children.values()), None)
