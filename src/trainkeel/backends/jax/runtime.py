"""Tasks under jit, on a mesh of all devices of all ranks."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from pydantic import PositiveInt

from trainkeel.backends.jax.chunks import Chunks, gains_from_chunks
from trainkeel.backends.jax.distributed import connect, join, register_stats
from trainkeel.base.errors import RunError
from trainkeel.cluster.placement import Placement
from trainkeel.cluster.shards import fetch
from trainkeel.config.schema import Config
from trainkeel.data.cache import cache_dir
from trainkeel.data.source import Batch
from trainkeel.engine.runtime import Runtime
from trainkeel.stats import Stat, Stats
from trainkeel.task import State, Task

log = logging.getLogger(__name__)

MOST_STEPS_IN_FLIGHT = 4


class JaxRuntime(Runtime):
    safetensors_tag = "flax"

    def __init__(
        self,
        settings: Config,
        placement: Placement,
        compile_cache: bool | str = True,
        tpu_pod: bool = False,
        steps_per_call: PositiveInt = 1,
    ) -> None:
        _configure(settings, compile_cache)
        join(placement, settings.cluster, tpu_pod)
        self.peers = connect()
        self.devices, self.device_kind = jax.local_device_count(), jax.devices()[0].device_kind
        self.compiles = settings.train.compile is not False
        self._check_nans = settings.train.check_nans
        self._seed, self._fsdp = settings.seed, settings.cluster.sharding == "fsdp"
        self.mesh = Mesh(np.array(self._ordered_devices()), ("data",))
        self._replicated = NamedSharding(self.mesh, PartitionSpec())
        self._by_row = NamedSharding(self.mesh, PartitionSpec("data"))
        in_one_call = self.compiles and self.mesh.size == 1 and not self._check_nans
        self._steps_per_call = steps_per_call if in_one_call else 1
        self._chunks: Chunks | None = None
        self._in_flight: deque[Any] = deque()
        self._gather = jax.jit(lambda array: array, out_shardings=self._replicated)
        self._finite_sums = jax.jit(_finite_sums, out_shardings=self._replicated)
        if self.peers.size > 1 and self.device_kind == "cpu":
            with _quiet_stdout():  # gloo announces itself there, in the first collective
                self._gather(self._send({"x": np.zeros(self.devices)})["x"]).block_until_ready()

    def init(self, task: Task, model_only: bool = False) -> State:
        register_stats()

        def init(clock: jax.Array) -> State:
            state = task.init(_key(clock))
            return self._place_state({"model": state["model"]} if model_only else state)

        def train_step(state: State, batch: Batch, clock: jax.Array) -> tuple[State, Stats]:
            before = _types(state)
            state, stats = task.train_step(state, self._place_rows(batch), _key(clock))
            _check_types(before, _types(state := self._place_state(state)))
            return state, self._place_stats(stats)

        def eval_step(model: Any, batch: Batch) -> Stats:
            return self._place_stats(task.eval_step(model, self._place_rows(batch)))

        self._train_step = jax.jit(train_step, donate_argnums=0) if self.compiles else train_step
        if self._check_nans:
            # No donation, since JAX finds the operation by running the step again. And a context,
            # since the global flag stops working once any library has left a context of its own.
            self._train_step = partial(_hunting_nans, jax.jit(train_step))
        self._eval_step = jax.jit(eval_step) if self.compiles else eval_step
        options: dict[str, Any] = {} if self._fsdp else {"out_shardings": self._replicated}
        if self.device_kind == "cpu":  # it runs once, and so compiles in half the time
            options["compiler_options"] = {"xla_backend_optimization_level": 1}
        state = jax.jit(init, **options)(self._clock(0))
        if self._fsdp and self.mesh.size > 1 and self.peers.rank == 0:
            _warn_if_little_is_sharded(state, self.mesh.size)
        if self._steps_per_call > 1 and gains_from_chunks(state):
            self._chunks = Chunks(train_step, self._steps_per_call)
        return state

    def train_step(self, state: State, batch: Batch, step: int) -> tuple[State, Stats]:
        if self._chunks:
            return self._chunks.add(state, batch, self._clock(step))
        batch, began = self._send(batch), time.monotonic()
        state, stats = self._train_step(state, batch, self._clock(step))
        self._throttle(stats)
        self.seconds_waiting_for_ranks += time.monotonic() - began
        return state, stats

    def settle(self, state: State) -> State:
        return self._chunks.settle(state) if self._chunks else state

    @contextmanager
    def evaluating(self, state: State) -> Iterator[Callable[[Batch], Stats]]:
        yield lambda batch: self._throttle(self._eval_step(state["model"], self._send(batch)))

    def non_finite(self, state: State) -> list[str]:
        arrays = {k: v for k, v in named(state).items() if jnp.issubdtype(v.dtype, jnp.inexact)}
        # A sum is several times quicker than `all`. It can overflow, hence the second look.
        sums = fetch(self._finite_sums(list(arrays.values())), self.peers, "finite")
        suspects = (name for name, finite in zip(arrays, sums, strict=True) if not finite)
        return [name for name in suspects if not jnp.isfinite(arrays[name]).all()]

    def parameters(self, state: State) -> dict[str, Any]:
        return named(state["model"])

    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        for name, array in self.parameters(state).items():
            whole = array if array.is_fully_replicated else self._gather(array)
            yield name, fetch(whole, self.peers, name)

    def load_weights(self, state: State, weights: Mapping[str, np.ndarray]) -> State:
        arrays = self.parameters(state)
        for name, value in weights.items():
            old = arrays[name]
            source = value.astype(old.dtype)
            arrays[name] = jax.make_array_from_callback(old.shape, old.sharding, source.__getitem__)
        return state | {"model": jax.tree.structure(state["model"]).unflatten(arrays.values())}

    def profiling(self, folder: Path) -> AbstractContextManager[Any]:
        return jax.profiler.trace(folder, create_perfetto_trace=self.peers.size == 1)

    def peak_device_memory(self) -> int | None:
        peaks = [(d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in jax.local_devices()]
        return max(peaks) or None

    def close(self) -> None:
        if self.peers.size > 1:
            jax.distributed.shutdown()

    def _ordered_devices(self) -> list[jax.Device]:
        return sorted(jax.devices(), key=lambda device: device.process_index)

    def _clock(self, step: int) -> np.ndarray:
        """An argument rather than a constant, so that all seeds share the compiled code."""
        return np.array([self._seed, step], np.uint32)

    def _send(self, batch: Batch) -> Batch:
        if self.mesh.size == 1 and self.compiles:
            return batch  # jit's own transfer is the quickest
        return jax.make_array_from_process_local_data(self._by_row, batch)

    def _throttle(self, stats: Stats) -> Stats:
        self._in_flight.append(jax.tree.leaves(stats)[:1])
        if len(self._in_flight) > MOST_STEPS_IN_FLIGHT:
            for array in self._in_flight.popleft():
                array.block_until_ready()
        return stats

    def _place_rows(self, batch: Batch) -> Batch:
        return jax.lax.with_sharding_constraint(batch, self._by_row)

    def _place_stats(self, stats: Stats) -> Stats:
        """Replicated, so that each rank reads its own copy. Summaries stay where they are."""

        def place(value: Any) -> Any:
            if not isinstance(value, Stat):
                return value
            return jax.lax.with_sharding_constraint(
                jax.tree.map(jnp.asarray, value), self._replicated
            )

        return jax.tree.map(place, stats, is_leaf=lambda value: isinstance(value, Stat))

    def _place_state(self, state: State) -> State:
        def place(leaf: Any) -> jax.Array:
            leaf = jnp.asarray(
                leaf, jnp.result_type(leaf)
            )  # weak types would cost a second compile
            # JAX shards only evenly, so an array with no such axis stays whole on each device.
            axes = [a for a, n in enumerate(leaf.shape) if self._fsdp and n % self.mesh.size == 0]
            spec = [None] * max(axes, key=leaf.shape.__getitem__) + ["data"] if axes else []
            return jax.lax.with_sharding_constraint(
                leaf, NamedSharding(self.mesh, PartitionSpec(*spec))
            )

        return jax.tree.map(place, state)


def named(tree: Any) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def _types(state: State) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in named(state).items()}


def _check_types(before: dict[str, str], after: dict[str, str]) -> None:
    """A resume restores into what `init` makes, and would cast the saved values to fit."""
    for name in before | after:
        if before.get(name) != after.get(name):
            raise RunError(
                f"the step turned the state's {name} from {before.get(name, 'nothing')} into "
                f"{after.get(name, 'nothing')}. Give it its final type and shape in init."
            )


def _hunting_nans(step: Callable, *args: Any) -> Any:
    with jax.debug_nans(True):
        return step(*args)


def _key(clock: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.key(clock[0]), clock[1])


def _finite_sums(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array.sum()) for array in arrays], bool)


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


def _configure(settings: Config, compile_cache: bool | str) -> None:
    if settings.train.deterministic:  # XLA reads this when the backend starts, not at import
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if compile_cache and not jax.config.jax_compilation_cache_dir:
        folder = cache_dir() / "jax" if compile_cache is True else Path(compile_cache).expanduser()
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def _warn_if_little_is_sharded(state: State, devices: int) -> None:
    leaves = jax.tree.leaves(state)
    whole = sum(a.size for a in leaves if a.is_fully_replicated) / sum(a.size for a in leaves)
    if whole > 0.1:
        log.warning(
            f"{whole:.0%} of the state has no axis that divides by {devices} devices, and stays "
            "whole on each. Choose widths that do."
        )
