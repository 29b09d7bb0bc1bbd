"""Tasks on one device a rank."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.distributed import connect, device, join
from trainkeel.backends.torch.state import take_apart
from trainkeel.base.arrays import to_numpy
from trainkeel.base.errors import RunError
from trainkeel.cluster.placement import Placement
from trainkeel.config.schema import Config
from trainkeel.data.source import Batch
from trainkeel.engine.runtime import LARGEST_PACKED_BYTES, Runtime
from trainkeel.stats import Stat, Stats, Summary
from trainkeel.task import State, Task


class TorchRuntime(Runtime):
    devices = 1
    safetensors_tag = "pt"

    def __init__(self, settings: Config, placement: Placement, tf32: bool = True) -> None:
        _configure(settings, tf32)
        join(placement, settings.cluster)
        self.peers = connect()
        self.compiles = bool(settings.train.compile)
        self._seed, self._device = settings.seed, device()
        self._on_cuda, self._on_cpu = self._device.type == "cuda", self._device.type == "cpu"
        self.device_kind = torch.cuda.get_device_name() if self._on_cuda else self._device.type
        self._fsdp = settings.cluster.sharding == "fsdp" and self.peers.size > 1
        self._copy_stream = torch.cuda.Stream() if self._on_cuda else None
        if self._on_cpu and sys.platform == "linux":
            _keep_freed_memory()

    def init(self, task: Task, model_only: bool = False) -> State:
        self._task = task
        state = task.init(self.reseed(0, 0))  # the same weights on every rank
        self._entries = set(state)
        return {"model": state["model"]} if model_only else state

    def train_step(self, state: State, batch: Batch, step: int) -> tuple[State, Stats]:
        rng = self.reseed(step, self.peers.rank)
        state, stats = self._task.train_step(state, self._send(batch), rng)
        if odd := state.keys() ^ self._entries:  # a resume restores only what `init` makes
            raise RunError(
                f"the step added or dropped the state's {min(odd)}. Make it in init, and keep it."
            )
        self.seconds_waiting_for_ranks = sync.Ranks.seconds_waiting
        return state, {name: _snapshot(value) for name, value in stats.items()}

    @contextmanager
    def evaluating(self, state: State) -> Iterator[Callable[[Batch], Stats]]:
        model = state["model"]
        modes = {module: module.training for module in model.modules()}

        def eval_step(batch: Batch) -> Stats:
            self.reseed(0, self.peers.rank)
            with torch.no_grad():
                return self._task.eval_step(model, self._send(batch))

        model.eval()
        try:
            yield eval_step
        finally:
            for module, training in modes.items():
                module.training = training

    def non_finite(self, state: State) -> list[str]:
        tensors = {name: sync.local(t) for name, t in take_apart(state)[0].items()}
        # A sum reads the tensor once and allocates nothing. It can overflow, hence the second look.
        sums = {name: t.sum() for name, t in tensors.items() if t.is_floating_point()}
        return [
            k for k, total in sums.items() if not (total.isfinite() or tensors[k].isfinite().all())
        ]

    def parameters(self, state: State) -> dict[str, Any]:
        """A tied weight appears once, under its first name."""
        unique: dict[int, tuple[str, Any]] = {}
        for name, tensor in state["model"].state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor):
                unique.setdefault(id(tensor), (name, tensor.detach()))
        return dict(unique.values())

    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in self.parameters(state).items():
            yield name, to_numpy(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor)

    def load_weights(self, state: State, weights: Mapping[str, Any]) -> State:
        targets = self.parameters(state)
        for name, value in weights.items():
            _fill(targets[name], value)
        return state

    @contextmanager
    def using_weights(self, state: State, weights: Mapping[str, Any]) -> Iterator[State]:
        own = {name: t.clone() for name, t in self.parameters(state).items() if name in weights}
        try:
            yield self.load_weights(state, weights)
        finally:
            self.load_weights(state, own)

    def pack_array(self, array: torch.Tensor, parameter: Any) -> dict[str, Any]:
        sharded = sync.is_sharded(array)
        packed = {
            "shape": tuple(array.shape),
            "dtype": str(array.dtype).removeprefix("torch."),
            "on_cpu": array.device != self._device,
            "sharded": sharded,
            # Such an array follows its parameter if the run continues with another sharding.
            "as_parameter": parameter is not None
            and (parameter.shape, sync.is_sharded(parameter)) == (array.shape, sharded),
        }
        small = not sharded and array.nbytes <= LARGEST_PACKED_BYTES
        return packed | {"values": to_numpy(array)} if small else packed

    def unpack_array(self, packed: dict[str, Any], parameter: Any) -> torch.Tensor:
        device = "cpu" if packed["on_cpu"] else self._device
        array = torch.empty(packed["shape"], dtype=getattr(torch, packed["dtype"]), device=device)
        sharded = sync.is_sharded(parameter) if packed["as_parameter"] else packed["sharded"]
        if sharded and self._fsdp:
            array = sync.shard_tensor(array)
        return _fill(array, packed["values"]) if "values" in packed else array

    @contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile() as profile:
            yield
        folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(folder / f"rank{self.peers.rank}.trace.json"))

    def peak_device_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self._on_cuda else None

    def close(self) -> None:
        if self.peers.size > 1 and self._on_cuda:
            torch.distributed.destroy_process_group()

    def reseed(self, *labels: object) -> torch.Generator:
        """A step's labels are its number and the rank, so no RNG state needs saving."""
        seed = xxhash.xxh3_64_intdigest(" ".join(map(str, (self._seed, *labels))).encode())
        if self._on_cuda:  # torch.manual_seed takes as long as a small step
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        elif not self._on_cpu:
            torch.manual_seed(seed)
        return torch.default_generator.manual_seed(seed)

    def _send(self, batch: Batch) -> Batch:
        tensors = {name: _tensor(array) for name, array in batch.items()}
        if self._on_cpu:
            return tensors
        if self._copy_stream is None:
            return {name: tensor.to(self._device) for name, tensor in tensors.items()}
        with torch.cuda.stream(self._copy_stream):  # overlaps with the step before
            tensors = {
                k: t.pin_memory().to(self._device, non_blocking=True) for k, t in tensors.items()
            }
        torch.cuda.current_stream().wait_stream(self._copy_stream)
        for tensor in tensors.values():
            tensor.record_stream(torch.cuda.current_stream())
        return tensors


def _snapshot(value: Any) -> Any:
    """Stats are read many steps later, by when a parameter or a buffer has changed in place."""
    if isinstance(value, list):
        return [_snapshot(part) for part in value]
    if isinstance(value, Stat):
        for name, field in vars(value).items():
            if isinstance(field, torch.Tensor):
                setattr(value, name, field.detach().clone())
    elif isinstance(value, Summary) and isinstance(value.value, torch.Tensor):
        value.value = value.value.detach()
    return value


@torch.no_grad()
def _fill(target: torch.Tensor, value: Any) -> torch.Tensor:
    value = _tensor(value) if isinstance(value, np.ndarray) else value
    if sync.is_sharded(target) and not sync.is_sharded(value):
        value = sync.shard_tensor(value, like=target)
    return target.copy_(value)


def _tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind not in "biufc":  # bfloat16, which torch can't take from NumPy
        array = array.astype(np.float32)
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _keep_freed_memory() -> None:
    """glibc hands a step's activations back to the kernel, and the next step faults them in."""
    trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 256 * 2**20)
    mallopt(mmap_threshold, 32 * 2**20)


def _configure(settings: Config, tf32: bool) -> None:
    # Adam's averages decay into denormals, which a CPU computes many times slower.
    torch.set_flush_denormal(True)
    if torch.cuda.is_available():
        precision = "tf32" if tf32 else "ieee"
        torch.backends.cuda.matmul.fp32_precision = precision
        torch.backends.cudnn.conv.fp32_precision = precision
        torch.backends.cudnn.benchmark = not settings.train.deterministic
    if settings.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if settings.train.check_nans:
        torch.autograd.set_detect_anomaly(True)
