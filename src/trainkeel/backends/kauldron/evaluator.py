"""The checkpointed evaluator, as a Kauldron evaluator."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Generator, Iterable, Iterator, Sized
from functools import cached_property
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import checkify
from kauldron import kd

from trainkeel.backends.jax.arrays import named
from trainkeel.backends.jax.distributed import connect
from trainkeel.backends.kauldron import remainders, states
from trainkeel.backends.kauldron.cursor import Cursor, digest_batch
from trainkeel.backends.kauldron.pipeline import unwrapped
from trainkeel.backends.kauldron.progress_files import ProgressFiles
from trainkeel.base import wire
from trainkeel.base.errors import UsageError
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.run.weights import digest_weights
from trainkeel.safety.resumable_pass import EvalContext, ResumablePass, when_complete

log = logging.getLogger(__name__)

SECONDS_TO_COMPILE = 1800.0  # a rank waits at least this long for the others

Share = tuple[Any, remainders.Rows]  # this rank's batch, which may be None, and all ranks' rows


class CheckpointedEvaluator(kd.evals.Evaluator):
    """Counts each example once, and continues after a kill.

    A change of the step, the weights, the settings, the first batch or your code starts it again.
    """

    save_every: int | None = 50  # in batches; with None, progress isn't saved
    keep_remainder: bool = True  # counts a last, short batch that the pipeline would drop or pad
    timeout: float = 7200.0  # seconds to wait for another process
    surroundings: EvalContext = dataclasses.field(default_factory=EvalContext, repr=False)

    def evaluate(self, state: kd.train.TrainState, step: int) -> kd.train.AuxiliariesState:
        self._assert_root_cfg_resolved()
        if self.discard_opt:
            state = state.replace(opt_state=None)
        state = self.init_transform.transform(state)
        with jax.transfer_guard("allow"):
            this_pass = _Pass(self, state, step)
            this_pass.run()
        when_complete(this_pass.drop_progress)
        aux = this_pass.merged
        if jax.process_index() == 0:
            self.writer.write_scalars(step, {"examples": this_pass.examples})
        self.writer.write_step_metrics(step=step, aux=aux, schedules={}, log_summaries=True)
        return aux

    def check(self) -> None:
        """Raises for settings that can't work."""
        repeats = getattr(unwrapped(self.ds), "num_epochs", 1) is None
        if self.num_batches is None and repeats:
            raise UsageError(
                f"The data of evaluator {self.name} never ends. Give its pipeline num_epochs=1, or "
                "the evaluator num_batches."
            )
        if self.num_batches is None and self.cache:
            raise UsageError(f"Evaluator {self.name} can only cache if num_batches is set.")

    @cached_property
    def mends_remainder(self) -> bool:
        ds = unwrapped(self.ds)
        mends = self.keep_remainder and remainders.loses_remainder(ds, self.num_batches)
        if mends and jax.process_index() == 0:
            log.info(
                f"Evaluator {self.name} keeps a last, short batch, which its pipeline would drop "
                "or pad."
            )
        return mends

    @cached_property
    def settings(self) -> str:
        """What decides the result besides the weights, as text that is the same in every run."""
        ds, names = unwrapped(self.ds), ("losses", "metrics", "summaries", "model", "model_method")
        parts = [type(self), self.num_batches, self.keep_remainder, self.base_cfg.seed, type(ds)]
        parts += [getattr(self, name) for name in names]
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
        ds = unwrapped(self.ds)
        return remainders.with_remainder(ds) if self.mends_remainder else ds


class _Pass(ResumablePass):
    """One evaluation. All ranks make the same calls, whichever of them still has data."""

    most_unmerged = 4  # a summary's state can be as large as its batch

    def __init__(self, owner: CheckpointedEvaluator, state: Any, step: int) -> None:
        owner.check()
        peers = connect(max(owner.timeout, SECONDS_TO_COMPILE))
        super().__init__(owner.name, peers, owner.surroundings, owner.save_every, owner.timeout)
        self.evaluator, self.state, self.keeps_progress = owner, state, bool(owner.save_every)
        self.merged: Any = None
        self._like: Any = None  # a state whose classes the saved values go back into
        self._marks: list[Any] = []  # each rank's saved position, on rank 0
        self._start()
        if self.keeps_progress:
            key = self._key(step, first_batch=self._first[0])
            folder = epath.Path(owner.base_cfg.workdir) / "evals" / self.name
            self._files = ProgressFiles(folder / f"{step}-{key[:12]}", key)

    def read(self) -> Generator[Share, None, None]:
        share = self._first if self.batches == 0 else self._next()
        while share:
            yield share
            share = self._next()

    def has_new_shape(self, share: Share) -> bool:
        return share[1].total != self.evaluator.ds.batch_size

    def step(self, share: Share) -> Iterator[Any]:
        (batch, rows), evaluator = share, self.evaluator
        self.examples += rows.total
        sharding = evaluator.base_cfg.sharding.batch
        number = kd.sharding.device_put(self.batches, kd.sharding.REPLICATED)
        for piece in remainders.place(batch, rows, evaluator.ds.batch_size, sharding, self.peers):
            yield evaluator.step(step_nr=number, state=self.state, batch=piece)

    def merge(self, outputs: list[Any]) -> None:
        for aux in states.localise(outputs, self.peers):
            if aux.error is not None:
                checkify.check_error(aux.error)
            self.merged = self.merged | aux.replace(error=None)
        if self.keeps_progress and self._like is None:
            self._like = self.merged | self.merged

    def save(self, progress: dict[str, Any]) -> None:
        try:
            aux = states.pack(self.merged, self._like)
            wire.encode(aux)
        except TypeError as error:
            log.warning(f"The evaluation of {self.name} can't be saved: in a metric, {error}.")
            self.keeps_progress = False
            return
        label, thorough = f"saving the evaluation of {self.name}", not progress["finished"]
        mark = collective_call(self.peers, label, lambda: self.cursor.mark(thorough).pack())
        marks = self.peers.collect(label, mark)
        saved = progress | {"examples": self.examples, "aux": aux, "marks": marks}
        rank_zero_call(self.peers, label, lambda: self._files.save(saved))

    def drop_progress(self) -> None:
        if self.evaluator.save_every and self.peers.rank == 0:
            self._files.save(None)

    def load(self) -> dict[str, Any] | None:
        if saved := self._files.load():
            self._marks = saved.pop("marks")  # they can be large, so each rank is sent only its own
        return saved

    def restore(self, saved: dict[str, Any]) -> bool:
        self.count(self._first)  # to learn the classes of the metrics' states
        if not (saved["finished"] or self._seek()):
            log.warning(f"The data of {self.name} has changed, so its evaluation starts again.")
            self._start()
            return False
        self.examples, self.merged = saved["examples"], states.unpack(saved["aux"], self._like)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self.merged.loss_states)):
            self._start()  # it has failed, and the cause may have been mended
            return False
        return True

    def _start(self) -> None:
        """Clears the totals, opens the data and reads its first batch."""
        self.batches = self.examples = 0
        self.merged = None
        self.context.activity.enter("evaluation", self.timeout)
        label = f"opening the data of {self.name}"
        self.cursor = collective_call(self.peers, label, lambda: Cursor(self.evaluator.batches()))
        if not (first := self._next()):
            raise UsageError(f"The data of evaluator {self.name} is empty. Check its pipeline.")
        self._first: Share = first

    def _next(self) -> Share | None:
        """Returns None when the data has ended on all ranks."""
        if self.batches == self.evaluator.num_batches:
            return None
        label = f"reading {self.name} batch {self.batches + 1}"
        batch = collective_call(self.peers, label, lambda: next(self.cursor, None))
        rows = remainders.count_rows(batch, self.peers, label)
        return (batch, rows) if rows.total else None

    def _seek(self) -> bool:
        """Moves each rank to its saved position, and returns whether all found the same data."""
        self.context.activity.enter("evaluation", self.timeout)
        label = f"finding the place in {self.name}"
        mark = self.peers.scatter(label, self._marks)
        same = collective_call(self.peers, label, lambda: self.cursor.seek(mark))
        return self.peers.fold(label, same, lambda a, b: a and b)

    def _key(self, step: int, first_batch: Any) -> str:
        """Each rank hashes only the shards that it holds, which is slow for a large model."""
        self.context.activity.enter("evaluation", self.context.activity.long_grace)
        weights = digest_weights(_own_shards([self.state.params, self.state.collections]))
        mine = wire.digest([step, self.evaluator.settings, weights, digest_batch(first_batch)])
        everyone = self.peers.collect(label := f"the key of {self.name}", mine)
        return rank_zero_call(self.peers, label, lambda: wire.digest(everyone))


def _length(ds: kd.data.Pipeline) -> int | None:
    """The number of examples, if the pipeline knows it."""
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
