"""Tasks under jit, on a mesh of all devices of all ranks."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import PositiveInt

from trainkeel.backends.jax.arrays import (
    JaxArrays,
    all_finite,
    as_numbers,
    check_batch,
    check_types,
    checksums,
    copy_to,
    from_numbers,
    named,
    types,
)
from trainkeel.backends.jax.distributed import (
    compiler_options,
    configure,
    connect,
    drop_cache_unless_shared,
    join,
    register_stats,
)
from trainkeel.backends.jax.multi_step import Chunks, Dataset, gains_from_chunks, gather_batch
from trainkeel.backends.jax.network import Network
from trainkeel.backends.jax.optimizers import Grouped, Rates
from trainkeel.backends.jax.shardings import Shardings, strongly_typed
from trainkeel.backends.jax.slices import CHECKSUMS, Slices, with_fixed_rounding
from trainkeel.backends.jax.tracing import Constants, audited
from trainkeel.backends.slices import check_slices
from trainkeel.base import heap, probe, wire
from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.probe import Probe
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.merging import Stacked
from trainkeel.cluster.placement import Placement
from trainkeel.config.groups import Groups
from trainkeel.config.schema import Config
from trainkeel.data.fields import Whole, arrays_by_name
from trainkeel.data.source import Batch
from trainkeel.engine.runtime import (
    LAST_STAGE,
    Checksum,
    DeviceMonitor,
    EvalStep,
    Runtime,
    TrainSteps,
)
from trainkeel.schedules import Schedule
from trainkeel.stats import SKIPPED, Loss, Max, Stats
from trainkeel.task import INDEX, State, StepInfo, Task, call_with_info, in_step, wants_index

log = logging.getLogger(__name__)

MOST_STEPS_IN_FLIGHT = 4


class JaxRuntime(Runtime):
    arrays: JaxArrays
    lr_scale: Rates
    global_batches = True

    def __init__(
        self,
        settings: Config,
        placement: Placement,
        compile_cache: bool | str = True,
        tpu_pod: bool = False,
        steps_per_call: PositiveInt = 1,
        x64: bool = False,
    ) -> None:
        configure(settings, compile_cache, x64)
        join(placement, settings.cluster, tpu_pod)
        self.peers = connect()
        drop_cache_unless_shared(self.peers)
        self.devices, self.device_kind = jax.local_device_count(), jax.devices()[0].device_kind
        self.compiles = settings.train.compile is not False
        self._check_nans = settings.train.check_nans
        # Rank 0's machine stands for all, since every rank must make the same mesh.
        nearby = rank_zero_call(self.peers, "the mesh", lambda: placement.local_size * self.devices)
        self.shardings = Shardings(self._ordered_devices(), settings.cluster, nearby)
        self.mesh = self.shardings.mesh
        in_one_call = self.compiles and self.mesh.size == 1 and not self._check_nans
        self._steps_per_call = steps_per_call if in_one_call else 1
        self.device_name = str(jax.local_devices()[0])
        self._probe: Probe | None = None
        self._in_flight: deque[Any] = deque()
        self.arrays, self.monitor = JaxArrays(self.peers, self.shardings), JaxMonitor()
        self.begin(settings)
        if self.peers.size > 1 and self.device_kind == "cpu":
            with _quiet_stdout():  # gloo announces itself there, in the first collective
                rows = self._send({"x": np.zeros(self.devices)})["x"]
                self.arrays.gather(rows).block_until_ready()

    def begin(self, settings: Config) -> None:
        self.lr_scale = Rates()
        self._seed, self._kept_fields = settings.seed, settings.data.keep_dtypes
        self._skips_bad_steps = settings.train.on_non_finite == "skip"
        self._train = settings.train
        self._chunks: Chunks | None = None
        self.slices = settings.train.slices
        self._slices: Slices | None = None
        self._checksums: Any = None  # of the latest step's slices
        if self.slices:
            check_slices(settings, self.mesh.size, jax.default_backend() == "gpu")
            if self.mesh.size > 1 and (self._check_nans or not self.compiles):
                raise UsageError(
                    "On JAX, train.slices needs a compiled step. Use one device to debug with "
                    "train.compile=false or train.check_nans."
                )
            self._slices = Slices(self.slices, self.shardings, bool(self._train.verify_every))
        self._task_may_have_changed = False
        self.scale_lr({}, 1.0)

    def optimizer(self, groups: Groups, schedule: Schedule) -> Callable[..., Any]:
        if groups.named:
            return Grouped(groups, self.lr_scale, schedule)
        return self.lr_scale.configured(groups.rest.make, schedule)

    def init(self, task: Task, model_only: bool = False) -> State:
        register_stats()
        self._task, self._wants_index = task, wants_index(task)
        self._train_constants = Constants(task, self._seed, "the train step")
        self._eval_constants = Constants(task, self._seed, "the eval step")
        state = self._first_state(task, model_only)
        if self.peers.rank == 0:
            self.shardings.warn_if_little_is_sharded(state)
        self._joins_steps = (
            not self.slices and self._steps_per_call > 1 and gains_from_chunks(state)
        )
        self._jit_train_step()
        self._jit_eval_step()
        return state

    def train_step(
        self, state: State, batch: Batch, step: int, index: Any = None
    ) -> tuple[State, Stats]:
        state, batch = self._retrace_if_stale(state), self._with_index(batch, index)
        arguments = self._seed_and_step(step), self._lr_factor
        if self._probe:
            state = self.flush(state)
            self._run_probe(state, self._send(batch), *arguments)
        if self._chunks:
            return self._chunks.add(state, batch, *arguments)
        batch = self._send(batch)
        with self.timed():
            state, stats = self._train_step(state, batch, *arguments)
            self._checksums = stats.pop(CHECKSUMS, None)
            return state, self.throttle(stats)

    def task_step(self, task: Task) -> Callable[..., tuple[State, Stats]]:
        """Returns the function of the state, the batch and the key that makes the update."""
        return partial(call_with_info, task.train_step)

    def _jit_train_step(self) -> None:
        on = self.shardings
        own = self.task_step(self._task)
        own = self._slices.train_step(own) if self._slices else own
        own = audited(own, self._train) if self.compiles else own

        @on.stepping()
        def train_step(
            state: State, batch: Batch, seed_and_step: jax.Array, lr_scale: jax.Array
        ) -> tuple[State, Stats]:
            before, self.lr_scale.value = types(state), lr_scale
            old = jax.tree.map(lambda array: array, state)  # a task may fill the same dicts
            batch, rng = on.place_rows(batch), _key(seed_and_step)
            index = None if self.slices else batch.pop(INDEX, None)
            with in_step(StepInfo(rng, jnp.int32(seed_and_step[1]), index)):
                state, stats = own(state, batch, rng)
            self.lr_scale.value = 1.0  # or the tracer would outlive its trace
            check_types(before, types(state := on.place_state(state)), "the step")
            if self._skips_bad_steps:
                state, stats = _unless_bad(old, state, stats)
            return state, on.place_stats(stats)

        self._traced = traced = self._train_constants.watch(train_step)
        self._train_step: Callable[..., tuple[State, Stats]] = train_step
        if self._check_nans:
            # No donation, since JAX finds the operation by running the step again. And a context,
            # since the global flag stops working once any library has left a context of its own.
            self._train_step = jax.debug_nans(True)(jax.jit(traced))
        elif self.compiles:
            self._train_step = self._jit(traced, donate_argnums=0)
        if self._joins_steps:
            self._chunks = Chunks(traced, self._steps_per_call, self.check_batch)

    def _jit_eval_step(self) -> None:
        on = self.shardings

        @on.stepping()
        def eval_step(model: Any, batch: Batch, address: jax.Array) -> Stats:
            def on_rows(model: Any, rows: Batch, rng: jax.Array) -> Stats:
                with in_step(StepInfo(rng, jnp.int32(address[1]), rows.pop(INDEX, None), False)):
                    return call_with_info(self._task.eval_step, model, rows)

            batch, rng = on.place_rows(batch), jax.random.fold_in(_key(address), address[2])
            evaluate = partial(self._slices.stats, on_rows) if self._slices else on_rows
            stats = evaluate(model, batch, rng)
            return on.place_stats(stats)

        watched = self._eval_constants.watch(eval_step)
        self._eval_step = self._jit(watched) if self.compiles else eval_step

    def _jit(self, step: Callable[..., Any], **keys: Any) -> Callable[..., Any]:
        on = self.shardings
        options = compiler_options(
            on.platform, self._train.remat, on.shard_size > 1, bool(self.slices)
        )
        return jax.jit(step, compiler_options=options or None, **keys)

    def _retrace_if_stale(self, state: State) -> State:
        """An attribute of the task is a constant of the program that has read it."""
        if not (self._task_may_have_changed or self._train_constants.changed_by_step):
            return state
        self._task_may_have_changed = False
        if self._train_constants.are_stale():
            state = self.flush(state)
            self._jit_train_step()
        return state

    def cache_dataset(
        self, state: State, arrays: Batch, mask: np.ndarray
    ) -> tuple[TrainSteps, bool]:
        self.check_batch(arrays)
        index = np.arange(len(jax.tree.leaves(arrays)[0]), dtype=np.int32)
        dataset = jax.device_put((self._with_index(arrays, index), mask))
        return partial(self._train_steps, dataset), self._joins_steps

    def _train_steps(
        self, dataset: Dataset, state: State, rows: np.ndarray, step: int
    ) -> tuple[State, Stats | Stacked]:
        if not self._chunks:
            return self.train_step(state, gather_batch(dataset, rows[0]), step)
        state = self._retrace_if_stale(state)
        arguments = self._seed_and_step(step), self._lr_factor
        if self._probe:
            self._run_probe(state, gather_batch(dataset, rows[0]), *arguments)
        result = self._chunks.run_on_dataset(state, dataset, rows, *arguments)
        if names := self._train_constants.changed_by_step:
            raise RunError(
                f"each step changes {names[0]}, which train.data_on_device would freeze. Compute "
                "it from a step argument of the method, or keep it in the state."
            )
        return result

    def flush(self, state: State) -> State:
        return self._chunks.flush(state) if self._chunks else state

    def reseed(self, *labels: object) -> None:
        self._task_may_have_changed = True  # JAX has no global generator, but a hook is next

    @contextmanager
    def probing(self, state: State, probe: Probe) -> Iterator[None]:
        self._probe = probe
        try:
            yield
        finally:
            self._probe = None

    def _run_probe(self, *arguments: Any) -> None:
        """Makes the step an extra time, since a probe would change the real one's compiled code."""

        def anew(*given: Any) -> Any:  # JAX would reuse its trace of the step itself
            return self._traced(*jax.tree.map(lambda array: array, given))

        probe.active = self._probe
        try:
            jax.block_until_ready((jax.jit(anew) if self.compiles else anew)(*arguments))
            jax.effects_barrier()
        finally:
            probe.active = None

    @contextmanager
    def gradient_checksums(self, state: State) -> Iterator[list[Checksum]]:
        found: list[Checksum] = []
        yield found
        for shard in getattr(self._checksums, "addressable_shards", []):
            found.append(Checksum(0, str(shard.device), "gradient", str(shard.data.tolist())))

    def state_checksums(self, state: State) -> list[Checksum]:
        """XLA's own all-reduce hands a wrong gradient on, before anything has seen it."""
        is_traceable = self.mesh.size == 1 or self._checksums is not None
        arrays, found = named(state), []
        for number, device in enumerate(jax.local_devices()):
            sums = checksums([array.addressable_data(number) for array in arrays.values()])
            for name, value in zip(arrays, sums.tolist(), strict=True):
                place = str(device) if is_traceable or arrays[name].is_fully_replicated else None
                found.append(Checksum(LAST_STAGE, place, name, (number, value)))
        return found

    def learning_rates(self, state: State) -> dict[str, float]:
        return self.lr_scale.used(state, self._host_lr_factor)

    @contextmanager
    def evaluating(self, state: State) -> Iterator[EvalStep]:
        def eval_step(batch: Batch, index: Any = None, step: int = 0, position: Any = ()) -> Stats:
            address = np.array([self._seed, step, int(wire.digest(position)[:8], 16)], np.uint32)
            batch = self._send(self._with_index(batch, index))
            return self.throttle(self._eval_step(state["model"], batch, address))

        if self._eval_constants.are_stale():
            self._jit_eval_step()
        self._task_may_have_changed = True
        yield eval_step

    def scale_lr(self, state: State, factor: float) -> State:
        state = self.flush(state)  # steps that were held back use the old factor
        self._lr_factor = copy_to(self.shardings.replicated, np.float32(factor))
        self._host_lr_factor = factor
        return state

    def expose_state(self, state: State) -> Callable[[State], State]:
        before = named(state)

        def take_back(edited: State) -> State:
            """New arrays are copied, since a step deletes its state, and the hook may keep them."""
            after = named(edited)
            for name, array in after.items():
                if name in before and array is not before[name]:
                    after[name] = copy_to(before[name].sharding, array)
            check_types(types(before), types(after), "it")
            return jax.tree.structure(edited).unflatten(after.values())

        return take_back

    def to_device(self, batch: Batch) -> Batch:
        return jax.tree.map(jnp.asarray, self._send(batch))

    def module(self, state: State) -> Any:
        weights, own = state["model"], vars(self._task)
        found = {k: v for k, v in own.items() if isinstance(v, Network) and v.fits(weights)}
        if "network" not in found and len(found) != 1:
            raise UsageError(
                'The task has no Network for state["model"], or several. Keep that one as '
                "self.network, or read the run's model.safetensors."
            )
        return found.get("network", next(iter(found.values()))).bind(weights)

    def close(self) -> None:
        if self.peers.size > 1:
            jax.distributed.shutdown()

    def check_batch(self, batch: Batch) -> None:
        check_batch(arrays_by_name(batch), self._kept_fields)

    def _first_state(self, task: Task, model_only: bool) -> State:
        def whole(seed_and_step: Any) -> State:
            state = task.init(_key(seed_and_step))
            return strongly_typed({"model": state["model"]} if model_only else state)

        def init(seed_and_step: jax.Array) -> State:
            make = with_fixed_rounding(whole, on) if self.slices else whole
            return on.place_state(make(seed_and_step))

        on, start = self.shardings, self._seed_and_step(0)
        options = {} if on.shard_size > 1 else {"out_shardings": on.replicated}
        program = jax.jit(init, **options).lower(start)
        size = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(program.out_info))
        if self.device_kind == "cpu" and on.shard_size > 1 and size >= heap.THRIFTY_BYTES:
            heap.return_freed_memory()
        text = program.as_text() if self.peers.size > 1 else ""
        if len(self.peers.tally("the first weights", wire.digest(text), most=2)) > 1:
            return self._from_rank_zero(partial(whole, start))  # the model has its own generator
        # It runs once, and so compiles in half the time.
        quick = {"xla_backend_optimization_level": 1} if self.device_kind == "cpu" else {}
        low_memory = compiler_options(on.platform, False, on.shard_size > 1, bool(self.slices))
        return program.compile(quick | low_memory or None)(start)

    def _from_rank_zero(self, init: Callable[[], State]) -> State:
        """Rank 0 makes the whole state on one device, and sends it one array at a time."""

        def share(leaf: Any) -> jax.Array:
            numbers = rank_zero_call(self.peers, "a weight", lambda: np.asarray(as_numbers(leaf)))
            return from_numbers(copy_to(self.shardings.of(leaf.shape), numbers), leaf)

        if self.peers.rank > 0:
            return jax.tree.map(share, jax.eval_shape(init))
        log.info("The ranks drew different first weights, so all of them start from rank 0's.")
        return jax.tree.map(share, jax.jit(init)())

    def _ordered_devices(self) -> list[jax.Device]:
        return sorted(jax.devices(), key=lambda device: device.process_index)

    def _seed_and_step(self, step: int) -> np.ndarray:
        """An argument rather than a constant, so that all seeds share the compiled code."""
        return np.array([self._seed, step], np.uint32)

    def _with_index(self, batch: Batch, index: Any) -> Batch:
        return batch | {INDEX: index} if self._wants_index and index is not None else batch

    def _send(self, batch: Batch) -> Batch:
        self.check_batch(batch)
        if self.mesh.size == 1 and self.compiles:
            return batch  # jit's own transfer is the quickest
        on = self.shardings
        places = jax.tree.map(lambda a: on.replicated if isinstance(a, Whole) else on.by_row, batch)
        return jax.make_array_from_process_local_data(places, batch)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """A step's collectives are inside it, so all of its time may be spent waiting for ranks."""
        began = time.monotonic()
        yield
        self.seconds_waiting_for_ranks += time.monotonic() - began

    def throttle(self, stats: Stats) -> Stats:
        self._in_flight.append(jax.tree.leaves(stats)[:1])
        if len(self._in_flight) > MOST_STEPS_IN_FLIGHT:
            for array in self._in_flight.popleft():
                array.block_until_ready()
        return stats


class JaxMonitor(DeviceMonitor):
    def profile(self, folder: Path) -> AbstractContextManager[Any]:
        return jax.profiler.trace(folder, create_perfetto_trace=jax.process_count() == 1)

    def peak_memory(self) -> int | None:
        peaks = [(d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in jax.local_devices()]
        return max(peaks) or None


def _unless_bad(old: State, new: State, stats: Stats) -> tuple[State, Stats]:
    """A bad gradient shows in the new state, whichever optimizer the task has."""
    parts = jax.tree.leaves(stats, is_leaf=lambda stat: isinstance(stat, Loss))
    new = jax.lax.optimization_barrier(new)  # so that a good step rounds as it does without this
    good = all_finite([new, stats.get("loss"), [part for part in parts if isinstance(part, Loss)]])
    return jax.lax.cond(good, lambda: new, lambda: old), stats | {SKIPPED: Max(jnp.int32(~good))}


def _key(seed_and_step: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed_and_step[0]), seed_and_step[1])


@contextmanager
def _quiet_stdout() -> Iterator[None]:
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
