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
from trainkeel.engine.runtime import LARGEST_PACKED_BYTES, Runtime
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
        self._lr_factor = self._replicate(np.float32(1))
        if self.peers.size > 1 and self.device_kind == "cpu":
            with _quiet_stdout():  # gloo announces itself there, in the first collective
                self._gather(self._send({"x": np.zeros(self.devices)})["x"]).block_until_ready()

    def init(self, task: Task, model_only: bool = False) -> State:
        register_stats()

        def init(seed_and_step: jax.Array) -> State:
            state = task.init(_key(seed_and_step))
            return self._place_state({"model": state["model"]} if model_only else state)

        def train_step(
            state: State, batch: Batch, seed_and_step: jax.Array, lr_scale: jax.Array
        ) -> tuple[State, Stats]:
            before, self.lr_scale.value = _types(state), lr_scale
            state, stats = task.train_step(state, self._place_rows(batch), _key(seed_and_step))
            self.lr_scale.value = 1.0  # or the tracer would outlive its trace
            _check_types(before, _types(state := self._place_state(state)), "the step")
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
        state = jax.jit(init, **options)(self._seed_and_step(0))
        if self._fsdp and self.mesh.size > 1 and self.peers.rank == 0:
            _warn_if_little_is_sharded(state, self.mesh.size)
        if self._steps_per_call > 1 and gains_from_chunks(state):
            self._chunks = Chunks(train_step, self._steps_per_call)
        return state

    def train_step(self, state: State, batch: Batch, step: int) -> tuple[State, Stats]:
        arguments = self._seed_and_step(step), self._lr_factor
        if self._chunks:
            return self._chunks.add(state, batch, *arguments)
        batch = self._send(batch)
        with self.timed():
            state, stats = self._train_step(state, batch, *arguments)
            return state, self.throttle(stats)

    def settle(self, state: State) -> State:
        return self._chunks.settle(state) if self._chunks else state

    @contextmanager
    def evaluating(self, state: State) -> Iterator[Callable[[Batch], Stats]]:
        yield lambda batch: self.throttle(self._eval_step(state["model"], self._send(batch)))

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

    def load_weights(self, state: State, weights: Mapping[str, Any]) -> State:
        arrays = self.parameters(state)
        for name, value in weights.items():
            arrays[name] = _copy_to(arrays[name].sharding, value.astype(arrays[name].dtype))
        return state | {"model": jax.tree.structure(state["model"]).unflatten(arrays.values())}

    def scale_lr(self, state: State, factor: float) -> State:
        state = self.settle(state)  # steps that were held back use the old factor
        self._lr_factor = self._replicate(np.float32(factor))
        return state

    def lend(self, state: State) -> Callable[[State], State]:
        before = named(state)

        def take_back(edited: State) -> State:
            """New arrays are copied, since a step deletes its state, and the hook may keep them."""
            after = named(edited)
            for name, array in after.items():
                if name in before and array is not before[name]:
                    after[name] = _copy_to(before[name].sharding, array)
            _check_types(_types(before), _types(after), "it")
            return jax.tree.structure(edited).unflatten(after.values())

        return take_back

    def pack_array(self, array: jax.Array, parameter: Any) -> dict[str, Any]:
        packed = {"shape": array.shape, "dtype": str(array.dtype)}
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            values = fetch(jax.random.key_data(array), self.peers, "a hook's key")
            return {"values": values, "key": str(jax.random.key_impl(array))}
        small, alone = array.nbytes <= LARGEST_PACKED_BYTES, self.peers.size == 1
        if array.is_fully_addressable and (small or not alone):  # Orbax takes no rank's own array
            return {"values": np.asarray(array)}
        return packed | {"sharded": not array.is_fully_replicated}

    def unpack_array(self, packed: dict[str, Any], parameter: Any) -> jax.Array:
        if "key" in packed:
            return jax.random.wrap_key_data(packed["values"], impl=packed["key"])
        if "values" in packed:
            return jnp.asarray(packed["values"])
        sharding = self._sharding(packed["shape"]) if packed["sharded"] else self._replicated
        return jnp.zeros(packed["shape"], packed["dtype"], device=sharding)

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

    def _seed_and_step(self, step: int) -> np.ndarray:
        """An argument rather than a constant, so that all seeds share the compiled code."""
        return np.array([self._seed, step], np.uint32)

    def _replicate(self, value: np.generic) -> jax.Array:
        return _copy_to(self._replicated, value)

    def _send(self, batch: Batch) -> Batch:
        if self.mesh.size == 1 and self.compiles:
            return batch  # jit's own transfer is the quickest
        return jax.make_array_from_process_local_data(self._by_row, batch)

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
            leaf = jnp.asarray(leaf, jnp.result_type(leaf))  # a weak type would compile again
            return jax.lax.with_sharding_constraint(leaf, self._sharding(leaf.shape))

        return jax.tree.map(place, state)

    def _sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        # JAX shards only evenly, so an array with no such axis stays whole on each device.
        axes = [a for a, n in enumerate(shape) if self._fsdp and n % self.mesh.size == 0]
        spec = [None] * max(axes, key=shape.__getitem__) + ["data"] if axes else []
        return NamedSharding(self.mesh, PartitionSpec(*spec))


def named(tree: Any) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def _copy_to(sharding: jax.sharding.Sharding, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return jax.jit(jnp.copy, out_shardings=sharding)(value)
    value = np.array(value, jnp.result_type(value))
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)


def _types(state: State) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in named(state).items()}


def _check_types(before: dict[str, str], after: dict[str, str], culprit: str) -> None:
    """A resume restores into what `init` makes, and would cast the saved values to fit."""
    for name in before | after:
        if before.get(name) != after.get(name):
            raise RunError(
                f"{culprit} turned the state's {name} from {before.get(name, 'nothing')} into "
                f"{after.get(name, 'nothing')}. Give it its final type and shape in init."
            )


def _hunting_nans(step: Callable, *args: Any) -> Any:
    with jax.debug_nans(True):
        return step(*args)


def _key(seed_and_step: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed_and_step[0]), seed_and_step[1])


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
