"""Tasks on one device a rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainkeel.backends.slices import Plan, SlicedBatch, check_slices
from trainkeel.backends.torch import disk_offload, grad_hooks, sync, verify
from trainkeel.backends.torch.descent import Descent
from trainkeel.backends.torch.distributed import configure, connect, device, join, mesh_for
from trainkeel.backends.torch.graphs import CudaRecorder, GraphedSteps, check_settings
from trainkeel.backends.torch.optimizer_state import OptimizerState
from trainkeel.backends.torch.optimizers import Grouped, SharedLrScale, used_rates
from trainkeel.backends.torch.slices import Slices
from trainkeel.backends.torch.snapshot import Layout, Snapshot, set_modes
from trainkeel.backends.torch.state import (
    bare_optimizers,
    inherit_as_built,
    note_settings,
    optimizers,
    take_apart,
)
from trainkeel.backends.torch.state_arrays import TorchArrays
from trainkeel.backends.torch.to_device import AnyDeviceGenerator, CachedDataset, Sender
from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.heap import keep_freed_memory
from trainkeel.base.probe import Probe
from trainkeel.base.rng import seed_for_step
from trainkeel.base.undo import after_job
from trainkeel.cluster.collective import assert_same
from trainkeel.cluster.merging import Stacked
from trainkeel.cluster.placement import Placement
from trainkeel.config.groups import Groups
from trainkeel.config.schema import Config
from trainkeel.data.source import Batch
from trainkeel.engine.runtime import Checksum, DeviceMonitor, EvalStep, Runtime, TrainSteps
from trainkeel.schedules import Schedule
from trainkeel.stats import Stat, Stats, Summary
from trainkeel.task import INDEX, State, StepInfo, Task, call_with_info, in_step, wants_index


class TorchRuntime(Runtime):
    devices = 1
    arrays: TorchArrays
    lr_scale: SharedLrScale
    recorder = CudaRecorder

    def __init__(
        self, settings: Config, placement: Placement, tf32: bool = True, cuda_graph: bool = False
    ) -> None:
        configure(settings, tf32)
        torch.compiler.disable()  # imports dynamo for the optimizer, while no garbage is collected
        join(placement, settings.cluster)
        self.peers = connect()
        self.compiles = bool(settings.train.compile)
        self._device = device()
        self._on_cuda, self._on_cpu = self._device.type == "cuda", self._device.type == "cpu"
        self.device_kind = torch.cuda.get_device_name() if self._on_cuda else self._device.type
        self.device_name = str(self._device)
        self._generators = [torch.default_generator]
        if self._on_cuda:
            self._generators.append(torch.cuda.default_generators[self._device.index])
        if not self._on_cpu:  # a notebook gets its generator on the device back too
            accelerator = torch.get_device_module(self._device)
            after_job(accelerator.set_rng_state, accelerator.get_rng_state())
        self._mesh = mesh_for(settings.cluster.sharding, settings.cluster.shard_size)
        self.arrays, self.monitor = TorchArrays(self._mesh), TorchMonitor(self.peers.rank)
        self._recorder = self.recorder() if cuda_graph else None
        self.begin(settings)
        self._send = Sender(self._device)
        if self._on_cpu:
            keep_freed_memory()

    def begin(self, settings: Config) -> None:
        self.lr_scale = SharedLrScale()
        self._seed, self._skips = settings.seed, settings.train.on_non_finite == "skip"
        self._watched: State = {}
        self._graphs: GraphedSteps | None = None
        if self._recorder:
            check_settings(settings.train)
        self.slices = settings.train.slices
        self._slices: Slices | None = None
        if self.slices:
            self._begin_slices(settings, self.slices)
        OptimizerState.allow_changes = settings.run.allow_changes

    def _begin_slices(self, settings: Config, count: int) -> None:
        check_slices(settings, self.peers.size, not self._on_cpu)
        if self.compiles and settings.cluster.sharding != "replicated":
            raise UsageError(
                "FSDP changes the kernels that torch.compile makes. With train.slices, set "
                "train.compile=false or cluster.sharding=replicated."
            )
        after_job(torch.set_num_threads, torch.get_num_threads())  # a caller's torch has read it
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1").partition(",")[0]))

        def reseed(*labels: object) -> None:
            seed_for_step(self._seed, *labels)
            self.reseed("slice", *labels)

        plan = Plan(count, self.peers.size, sharded=self._mesh is not None)
        self._slices = Slices(plan, self.peers.rank, reseed)

    def optimizer(self, groups: Groups, schedule: Schedule) -> Callable[..., Any]:
        needs_model = groups.named or "model" in groups.rest.make.takes
        return Grouped(groups) if needs_model else groups.rest.make

    def init(self, task: Task, model_only: bool = False) -> State:
        self._task, self._wants_index = task, wants_index(task)
        with nullcontext() if self._mesh is None else disk_offload.building():
            state = task.init(self._rng(0, 0))
        self._entries = set(state)
        if model_only:
            return {"model": state["model"]}
        _put_in_training_mode(state)
        note_settings(state)
        if self.slices and (bare := bare_optimizers(state)):
            raise UsageError(f"With train.slices, the state's {min(bare)} must be in a Descent.")
        if self._skips:
            grad_hooks.check_can_skip(state)
        self._watched = {}
        self.pending_gradients = grad_hooks.PendingGradients(self._watched)
        self._buffers: list[tuple[nn.Module, str]] = []
        self._watch(state)
        if self.peers.size > 1:
            self._broadcast_state(state)
        self.arrays.allow_infinities_of(state)
        return state

    def train_step(
        self, state: State, batch: Batch, step: int, index: Any = None
    ) -> tuple[State, Stats]:
        return self._step(state, self._send(batch), step, self._send_index(index))

    def cache_dataset(
        self, state: State, arrays: Batch, mask: np.ndarray
    ) -> tuple[TrainSteps, bool]:
        data = CachedDataset(arrays, mask, self._device)
        if self._recorder:
            self._graphs = GraphedSteps(self._task, state, data, self._recorder)
        return partial(self._train_steps, data), self._graphs is not None

    @property
    def had_independent_rows(self) -> bool:  # type: ignore[override]
        for generator in self._generators:
            fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
            if not torch.equal(fresh.get_state(), generator.get_state()):
                return False
        modules = _modules(self._watched)
        has_buffers = any(True for module in modules for _ in module.buffers())
        has_batch_norm = any("BatchNorm" in type(m).__name__ for r in modules for m in r.modules())
        return (self._on_cuda or self._on_cpu) and not (has_buffers or has_batch_norm)

    def _train_steps(
        self, data: CachedDataset, state: State, rows: np.ndarray, step: int
    ) -> tuple[State, Stats | Stacked]:
        indices = self._send({"rows": rows})["rows"]
        if self._graphs:
            return self._graphs.steps(state, indices, step, lambda step: self._rng(step, 0))
        index = data.index(indices[0]) if self._wants_index else None
        return self._step(state, data.batch(indices[0]), step, index)

    def _step(self, state: State, batch: Any, step: int, index: Any) -> tuple[State, Stats]:
        rng = self._rng(step, self.rng_rank)
        if self._slices:
            modules = {k: v for k, v in state.items() if isinstance(v, nn.Module)}
            self._slices.begin_step(self._task, modules, step)
            rows = batch if index is None else batch | {INDEX: index}
            batch, index = SlicedBatch(rows, self._slices), None
        make = partial(call_with_info, self._task.train_step, state, batch, rng)
        with in_step(StepInfo(rng, step, index)):
            state, stats = grad_hooks.step_unless_bad(state, make) if self._skips else make()
        if odd := state.keys() ^ self._entries:  # a resume restores only what `init` makes
            raise RunError(
                f"the step added or dropped the state's {min(odd)}. Make it in init, and keep it."
            )
        self._watch(state)
        if (
            self._buffers and not self.slices
        ):  # batch statistics differ by rank, and a checkpoint holds rank 0's
            sync.Ranks.broadcast(getattr(module, name) for module, name in self._buffers)
        self.seconds_waiting_for_ranks = sync.Ranks.seconds_waiting
        stats = {name: _copy_stat(value) for name, value in stats.items()}
        return state, self._slices.numbered(stats) if self._slices else stats

    def snapshot(self, state: State) -> Callable[[State], State]:
        self._forget_graph()
        return verify.snapshot(state)

    def gradient_checksums(self, state: State) -> AbstractContextManager[list[Checksum]]:
        return verify.gradient_checksums(state)

    def state_checksums(self, state: State) -> list[Checksum]:
        return verify.state_checksums(state)

    def probing(self, state: State, probe: Probe) -> AbstractContextManager[None]:
        self._forget_graph()  # a replay would run none of the probe's hooks
        return grad_hooks.probing(state, probe)

    def learning_rates(self, state: State) -> dict[str, float] | None:
        return used_rates(optimizers(state)) or None

    @contextmanager
    def evaluating(self, state: State) -> Iterator[EvalStep]:
        model, modules = state["model"], _modules(state)
        trained = Snapshot(modules)
        ready: Layout

        def begin() -> Layout:
            model.eval()
            return Layout(modules)

        def eval_step(batch: Batch, index: Any = None, step: int = 0, position: Any = ()) -> Stats:
            def on_slice(given: tuple[Batch, Any], number: int) -> Stats:
                seed_for_step(self._seed, "evaluation", step, position, number)
                return on_rows(*given, step, position, number)

            given = self._send(batch), self._send_index(index)
            if self._slices:
                return self._slices.evaluate(on_slice, given)
            return on_rows(*given, step, position, self.peers.data.rank)

        def on_rows(rows: Batch, index: Any, step: int, *labels: object) -> Stats:
            """Each batch sees the same model, so no result depends on those before it."""
            nonlocal ready
            rng = self._rng("evaluation", step, *labels)
            with torch.no_grad(), in_step(StepInfo(rng, step, index, False)):
                stats = call_with_info(self._task.eval_step, model, rows)
            stats = {name: _copy_stat(value, summaries=True) for name, value in stats.items()}
            ready.restore()
            if ready.values_changed():
                trained.restore()
                ready = begin()
            return stats

        try:
            ready = begin()
            yield eval_step
        finally:
            trained.restore()

    def expose_state(self, state: State) -> Callable[[State], State]:
        self._forget_graph()
        return self._watch

    def to_device(self, batch: Batch) -> Batch:
        return self._send(batch)

    def module(self, state: State) -> nn.Module:
        return state["model"].eval()

    def close(self) -> None:
        if self.peers.size > 1 and self._on_cuda:
            torch.distributed.destroy_process_group()

    def reseed(self, *labels: object) -> None:
        """A step's labels are its number and the rank, so no RNG state needs saving."""
        seed = xxhash.xxh3_64_intdigest(" ".join(map(str, (self._seed, *labels))).encode())
        if not (self._on_cuda or self._on_cpu):
            torch.manual_seed(seed)  # it takes as long as a small step
        for generator in self._generators:
            generator.manual_seed(seed)

    def _rng(self, *labels: object) -> Any:
        self.reseed(*labels)
        return self._generators[-1] if self._on_cpu else AnyDeviceGenerator(self._generators[-1])

    def _send_index(self, index: np.ndarray | None) -> torch.Tensor | None:
        is_wanted = self._wants_index and index is not None
        return self._send({INDEX: index})[INDEX] if is_wanted else None

    def _forget_graph(self) -> None:
        if self._graphs:
            self._graphs.forget()

    def _broadcast_state(self, state: State) -> None:
        """Weights may be drawn from a generator that no seed of ours reaches."""
        buffers = [buffer for module in _modules(state) for buffer in module.buffers()]
        tensors = take_apart(state)[0]
        shapes = {name: f"{tuple(t.shape)} {t.dtype}" for name, t in tensors.items()}
        assert_same(self.peers, "the shape of the state", shapes)
        sync.Ranks.broadcast([*tensors.values(), *buffers])  # a state_dict leaves some buffers out

    def _watch(self, state: State) -> State:
        """Registers the modules and optimizers, including any that a step or a hook replaced."""
        kinds, watched = (nn.Module, Descent, Optimizer, LRScheduler), self._watched
        new = {k: v for k, v in state.items() if v is not watched.get(k) and isinstance(v, kinds)}
        if not new:
            return state
        for key in new.keys() & watched.keys():
            inherit_as_built(watched[key], new[key])
        watched.update(new)
        for key, optimizer in bare_optimizers(state).items():
            if key in new:
                self.lr_scale.apply_to(optimizer)
                self.pending_gradients.watch(optimizer)
        if self.peers.size > 1:
            self._buffers = [
                (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
                for model in _modules(state)
                for name in sorted(dict(model.named_buffers()).keys() & model.state_dict().keys())
            ]
        return state


def _copy_stat(value: Any, summaries: bool = False) -> Any:
    """Stats are read many steps later, by when a parameter or a buffer has changed in place."""
    if isinstance(value, list):
        return [_copy_stat(part, summaries) for part in value]
    if isinstance(value, Stat):
        for name, field in vars(value).items():
            if isinstance(field, torch.Tensor):
                setattr(value, name, (field.detach() if field.requires_grad else field).clone())
    elif isinstance(value, Summary) and isinstance(value.value, torch.Tensor):
        # Training reads only the latest summary, so copies would just fill the device.
        value.value = value.value.detach().clone() if summaries else value.value.detach()
    return value


def _put_in_training_mode(state: State) -> None:
    """Calls `train` as a plain loop does, but leaves in evaluation mode what was put there.

    from_pretrained gives a model that is wholly in evaluation mode, and so would have no dropout.
    """
    groups = [group for optimizer in optimizers(state).values() for group in optimizer.param_groups]
    updated = {id(param) for group in groups for param in group["params"]}
    for module in _modules(state):
        is_trained = any(id(param) in updated for param in module.parameters())
        if training := {layer for layer in module.modules() if layer.training}:
            built = list(module.modules())
            with suppress(NotImplementedError):  # torch.export's modules have no modes
                module.train()
            set_modes(module, {layer: layer.training and layer in training for layer in built})
        elif is_trained:
            module.train()


def _modules(state: State) -> list[nn.Module]:
    return [entry for entry in state.values() if isinstance(entry, nn.Module)]


class TorchMonitor(DeviceMonitor):
    def __init__(self, rank: int) -> None:
        self._rank = rank

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile() as profile:
            yield
        folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(folder / f"rank{self._rank}.trace.json"))

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated() if device().type == "cuda" else None
