"""The checkpointed evaluator, as a Kauldron evaluator."""

import dataclasses
import inspect
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import checkify
from kauldron import kd

from trainkeel.backends.jax.distributed import connect
from trainkeel.backends.jax.runtime import named
from trainkeel.backends.kauldron import remainders, states
from trainkeel.backends.kauldron.cursor import Cursor, digest_batch
from trainkeel.backends.kauldron.pipeline import unwrapped
from trainkeel.backends.kauldron.progress_files import ProgressFiles
from trainkeel.base import faults, wire
from trainkeel.base.errors import Stopped, UsageError
from trainkeel.base.files import checksum
from trainkeel.cluster.collective import collective_call, rank_zero_call
from trainkeel.run.weights import digest_weights
from trainkeel.safety.evaluator import EvalContext

log = logging.getLogger(__name__)

SECONDS_TO_COMPILE = 1800.0  # the least that a rank waits for the others
MOST_BATCHES_UNMERGED = 4  # a summary's state can be as large as its batch


class CheckpointedEvaluator(kd.evals.Evaluator):
    """Counts each example once, continues after a kill, and keeps its result.

    Progress is keyed by the step, the weights, the settings, their code and the first batch.
    """

    save_every: int | None = 50  # batches; None saves nothing
    keep_remainder: bool = True  # even where the pipeline would drop or pad it
    timeout: float = 7200.0  # seconds to wait for another process
    surroundings: EvalContext = dataclasses.field(default_factory=EvalContext, repr=False)

    def evaluate(self, state: kd.train.TrainState, step: int) -> kd.train.AuxiliariesState:
        self._assert_root_cfg_resolved()
        if self.discard_opt:
            state = state.replace(opt_state=None)
        state = self.init_transform.transform(state)
        with jax.transfer_guard("allow"):
            aux, examples = _Pass(self, state, step).run()
        if jax.process_index() == 0:
            self.writer.write_scalars(step, {"examples": examples})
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
        parts += [getattr(self, name) for name in added]  # by a subclass
        measures = jax.tree.leaves([self.losses, self.metrics, self.summaries])
        parts += [_length(ds), _code([self, self.model, *measures])]
        for value in (getattr(ds, field.name) for field in dataclasses.fields(ds) if field.repr):
            is_data = isinstance(value, Sized) and not isinstance(value, str) and len(value) > 100
            parts.append(len(value) if is_data else value)
        return re.sub(r"0x[0-9a-f]{6,}", "", repr(parts))

    def batches(self) -> Iterable[Any]:
        """This process's, on the host."""
        return self._cached if self.cache else self._read()

    @cached_property
    def _cached(self) -> list[Any]:
        return list(itertools.islice(self._read(), self.num_batches))

    def _read(self) -> Iterable[Any]:
        ds = unwrapped(self.ds)
        return remainders.with_remainder(ds) if self.mends_remainder else ds


class _Pass:
    """One evaluation. All ranks make the same calls, whichever of them still has data."""

    def __init__(self, evaluator: CheckpointedEvaluator, state: Any, step: int) -> None:
        evaluator.check()
        self.evaluator, self.state, self.step = evaluator, state, step
        self.name, self.around = evaluator.name, evaluator.surroundings
        self.peers = connect(max(evaluator.timeout, SECONDS_TO_COMPILE))
        self.batches = self.examples = 0
        self.merged: Any = None
        self._pending: list[Any] = []
        self._like: Any = None  # a state whose classes the saved values go back into
        self._files: ProgressFiles | None = None
        self._open()

    def run(self) -> tuple[kd.train.AuxiliariesState, int]:
        if not (first := self._read()):
            raise UsageError(f"The data of evaluator {self.name} is empty. Check its pipeline.")
        self._count(*first)
        if self.evaluator.save_every and self._resume(first[0]):
            return self.merged, self.examples
        while True:
            stop, every = self.around.should_stop(), self.evaluator.save_every
            if stop or (every and self.batches % every == 0):
                self._save(finished=False)
            if stop:
                raise Stopped
            if not (share := self._read()):
                break
            faults.trip("evaluation", self.batches + 1)
            self._count(*share)
        self._save(finished=True)
        return self.merged, self.examples

    def _open(self) -> None:
        self.around.activity.enter("evaluation", self.evaluator.timeout)
        label = f"opening the data of {self.name}"
        self.cursor = collective_call(self.peers, label, lambda: Cursor(self.evaluator.batches()))

    def _read(self) -> tuple[Any, remainders.Rows] | None:
        """This rank's batch, which may be None, and all ranks' rows. None when all have ended."""
        if self.batches == self.evaluator.num_batches:
            return None
        self.around.activity.enter("evaluation", self.evaluator.timeout)
        label = f"reading {self.name} batch {self.batches + 1}"
        batch = collective_call(self.peers, label, lambda: next(self.cursor, None))
        rows = remainders.count_rows(batch, self.peers, label)
        return (batch, rows) if rows.total else None

    def _count(self, batch: Any, rows: remainders.Rows) -> None:
        activity, usual = self.around.activity, self.evaluator.ds.batch_size
        compiles = self.batches == 0 or rows.total != usual
        activity.enter("evaluation", activity.long_grace if compiles else 0.0)
        if self.batches == 0:
            faults.trip("evaluation", 1)
        self._pending += self._steps(batch, rows)
        self.batches, self.examples = self.batches + 1, self.examples + rows.total
        if compiles or len(self._pending) >= MOST_BATCHES_UNMERGED:
            self._merge()

    def _steps(self, batch: Any, rows: remainders.Rows) -> Iterator[Any]:
        evaluator, sharding = self.evaluator, self.evaluator.base_cfg.sharding.batch
        number = kd.sharding.device_put(self.batches, kd.sharding.REPLICATED)
        for piece in remainders.place(batch, rows, evaluator.ds.batch_size, sharding, self.peers):
            yield evaluator.step(step_nr=number, state=self.state, batch=piece)

    def _merge(self) -> None:
        for aux in states.localise(self._pending, self.peers):
            if aux.error is not None:
                checkify.check_error(aux.error)
            self.merged = self.merged | aux.replace(error=None)
        self._pending.clear()

    def _resume(self, first_batch: Any) -> bool:
        """Takes up any saved progress, and returns whether that was finished."""
        key = self._key(first_batch)
        workdir = epath.Path(self.evaluator.base_cfg.workdir)
        self._files = ProgressFiles(workdir / "evals" / self.name / f"{self.step}-{key[:12]}", key)
        self._like = self.merged | self.merged
        files, label = self._files, f"reading the progress of {self.name}"
        marks: list[Any] = []

        def load() -> dict[str, Any] | None:
            saved = files.load()
            marks.extend(saved.pop("marks") if saved else [])
            return saved

        if (saved := rank_zero_call(self.peers, label, load)) is None:
            return False
        if saved["finished"]:
            log.info(f"Reusing the finished evaluation of {self.name}.")
        elif self._seek(self.peers.scatter(label, marks)):
            log.info(f"Continuing the evaluation of {self.name} after batch {saved['batches']}.")
        else:
            log.warning(f"The data of {self.name} has changed, so its evaluation starts again.")
            self.batches, self.examples, self.merged = 0, 0, None
            self._open()
            self._count(*self._read())  # type: ignore[misc]
            return False
        self.batches, self.examples = saved["batches"], saved["examples"]
        self.merged = states.unpack(saved["aux"], self._like)
        return saved["finished"]

    def _seek(self, mark: dict[str, Any]) -> bool:
        self.around.activity.enter("evaluation", self.evaluator.timeout)
        label = f"finding the place in {self.name}"
        same = collective_call(self.peers, label, lambda: self.cursor.seek(mark))
        return self.peers.fold(label, same, lambda a, b: a and b)

    def _save(self, finished: bool) -> None:
        self._merge()
        if not (files := self._files):
            return
        label = f"saving the evaluation of {self.name}"
        try:
            aux = states.pack(self.merged, self._like)
            wire.encode(aux)
        except TypeError as error:
            log.warning(f"The evaluation of {self.name} can't be saved: in a metric, {error}.")
            self._files = None
            return
        mark = collective_call(self.peers, label, lambda: self.cursor.mark(not finished).pack())
        counts = {"batches": self.batches, "examples": self.examples, "finished": finished}
        progress = {**counts, "aux": aux, "marks": self.peers.collect(label, mark)}
        rank_zero_call(self.peers, label, lambda: files.save(progress))

    def _key(self, first_batch: Any) -> str:
        """Each rank hashes only the shards that it holds."""
        weights = digest_weights(_own_shards([self.state.params, self.state.collections]))
        mine = wire.digest([self.step, self.evaluator.settings, weights, digest_batch(first_batch)])
        everyone = self.peers.collect(label := f"the key of {self.name}", mine)
        return rank_zero_call(self.peers, label, lambda: wire.digest(everyone))


def _length(ds: kd.data.Pipeline) -> int | None:
    """In examples, where the pipeline knows it."""
    if isinstance(ds, kd.data.InMemoryPipeline):
        return ds.num_examples
    source = getattr(ds, "data_source", None)
    return len(source) if isinstance(source, Sized) else None


def _code(objects: list[Any]) -> list[str]:
    """Checksums of the files that define their classes."""
    files = set()
    for kind in {kind for each in objects for kind in type(each).__mro__}:
        with suppress(TypeError, OSError):  # built in, or made in a notebook
            files.add(Path(inspect.getfile(kind)))
    return sorted(checksum(path) for path in files if path.is_file())


def _own_shards(tree: Any) -> Iterator[tuple[str, np.ndarray]]:
    for name, array in named(tree).items():
        if not isinstance(array, jax.Array):
            yield name, np.asarray(array)
        elif not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            shards = (shard for shard in array.addressable_shards if shard.replica_id == 0)
            yield from ((name, np.asarray(shard.data)) for shard in shards)
