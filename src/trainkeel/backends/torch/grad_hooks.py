"""Gradients before their update: to skip a bad one, to examine them, or to checkpoint them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.descent import Descent
from trainkeel.backends.torch.distributed import device, world_size
from trainkeel.backends.torch.optimizer_state import OptimizerState
from trainkeel.backends.torch.optimizers import needs_closure
from trainkeel.backends.torch.state import bare_optimizers, named_tensors, optimizers
from trainkeel.backends.torch.to_device import from_numpy
from trainkeel.base import tree
from trainkeel.base.arrays import to_numpy
from trainkeel.base.errors import UsageError
from trainkeel.base.probe import Probe
from trainkeel.stats import SKIPPED, Max, Stats
from trainkeel.task import State


class _BadGradient(BaseException):  # so that a task's own `except Exception` lets it pass
    pass


def check_can_skip(state: State) -> None:
    found = list(optimizers(state).values())
    if len(found) != 1 or needs_closure(found[0]):
        raise UsageError(
            "On torch, train.on_non_finite=skip needs a state with one optimizer that updates once "
            "a step, since an update can't be taken back. Use train.skip_steps."
        )


def step_unless_bad(state: State, step: Callable[[], tuple[State, Stats]]) -> tuple[State, Stats]:
    """Leaves the step before its update if a loss or a gradient isn't finite on any rank."""
    (optimizer,) = optimizers(state).values()
    params = [param for group in optimizer.param_groups for param in group["params"]]
    buffers = [
        (layer, name, buffer, buffer.clone())
        for _, layer in _layers(state)
        for name, buffer in layer.named_buffers(recurse=False)
    ]

    def check(stats: Stats) -> None:
        losses = [loss.total for _, loss in tree.leaves(stats.get("loss", []))]
        grads = [_values(param.grad) for param in params if param.grad is not None]
        flags = [~torch.as_tensor(t, device=device()).isfinite().all() for t in (*losses, *grads)]
        bad = torch.stack([*flags, torch.zeros((), dtype=torch.bool, device=device())]).sum()
        if world_size() > 1:
            torch.distributed.all_reduce(bad)
        if bad:
            raise _BadGradient

    try:
        with _before_updates(state, check):
            return step()
    except _BadGradient:
        optimizer.zero_grad()
        for layer, name, buffer, before in buffers:  # the forward pass has written to them
            setattr(layer, name, buffer.copy_(before))
        return state, {SKIPPED: Max(1)}


@contextmanager
def probing(state: State, probe: Probe) -> Iterator[None]:
    def note_output(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        tensors = [leaf for _, leaf in tree.leaves(output) if isinstance(leaf, torch.Tensor)]
        probe.note_output(name or "the model", all(sync.local(t).isfinite().all() for t in tensors))

    def note_gradients(_: Stats) -> None:
        for path, layer in _layers(state):
            for name, param in layer.named_parameters(path, recurse=False):
                if param.grad is not None and seen.setdefault(id(param), name) == name:
                    grad = _values(sync.whole(param.grad)).abs().float()
                    probe.gradients[name] = grad.norm().item()

    seen: dict[int, str] = {}  # a tied weight counts once
    with _before_updates(state, note_gradients), ExitStack() as stack:
        if probe.layers:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, layer in _layers(state):
                if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                    stack.enter_context(layer.register_forward_hook(partial(note_output, name)))
        yield


@contextmanager
def _before_updates(state: State, hook: Callable[[Stats], None]) -> Iterator[None]:
    """A Descent calls `hook` before it clips. Any other optimizer does as its step begins."""
    descents = [entry for entry in state.values() if isinstance(entry, Descent)]
    others = bare_optimizers(state).values()
    with ExitStack() as stack:
        for descent in descents:
            descent.observers.append(hook)
            stack.callback(descent.observers.remove, hook)
        if others:  # a global hook runs before the optimizer's own, which scale its rate
            own = register_optimizer_step_pre_hook(lambda o, *_: hook({}) if o in others else None)
            stack.enter_context(own)
        yield


def _layers(state: State) -> Iterator[tuple[str, nn.Module]]:
    for key, entry in state.items():
        if isinstance(entry, nn.Module):
            yield from entry.named_modules(prefix="" if key == "model" else key)


def _values(grad: torch.Tensor) -> torch.Tensor:
    return grad.coalesce().values() if grad.is_sparse else sync.local(grad)


class PendingGradients:
    """Gradients that a task has accumulated for an optimizer with no Descent, and not yet used."""

    def __init__(self, state: State) -> None:
        self._state = state

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        def mark_used(*_: Any) -> None:
            for param in (param for group in optimizer.param_groups for param in group["params"]):
                if param.grad is not None:
                    param.grad.used_version = param.grad._version

        optimizer.register_step_post_hook(mark_used)

    def state_dict(self) -> dict[str, Any]:
        pending = {}
        for name, param in self._params().items():
            if (grad := param.grad) is None or getattr(grad, "used_version", -1) == grad._version:
                continue
            parts = [grad._indices(), grad._values()] if grad.is_sparse else [grad]
            # Of a large tensor one copy is saved, but each rank gets its own NumPy arrays back.
            may_differ = world_size() > 1 and not sync.is_sharded(grad)
            pending[name] = [*map(to_numpy, parts)] if may_differ else parts
        return pending

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, param in self._params().items():
            parts = [from_numpy(p) if isinstance(p, np.ndarray) else p for p in saved.get(name, ())]
            if len(parts) == 2:
                parts = [torch.sparse_coo_tensor(*parts, param.shape, check_invariants=True)]
            param.grad = sync.placed_like(parts[0], param).to(param.device) if parts else None

    def _params(self) -> dict[str, torch.Tensor]:
        known = named_tensors(self._state)
        return {
            f"{key}.{name}": param
            for key, optimizer in bare_optimizers(self._state).items()
            for name, param in OptimizerState(optimizer, known).held().items()
        }
