"""A task's state as named tensors, and a skeleton of plain data that says where they go.

An entry of the state is a tensor, plain data, or anything with `state_dict`.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.descent import Descent
from trainkeel.backends.torch.distributed import device
from trainkeel.backends.torch.optimizer_state import AS_BUILT, OptimizerState, merge, note_as_built
from trainkeel.backends.torch.snapshot import set_modes
from trainkeel.base.tree import KeyPath, children, dotted, leaves, map_leaves
from trainkeel.task import State

TENSOR, _SPARSE = "__tensor__", "__sparse__"
_SETTINGS = "_settings"  # an entry of the skeleton: see optimizer_state.py


def take_apart(state: State) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    tensors = {}

    def take(path: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.is_sparse:  # not coalesced, since that would change how later sums round
            indices = take((*path, "indices"), leaf._indices())
            values = take((*path, "values"), leaf._values())
            return {_SPARSE: [indices, values, tuple(leaf.shape), leaf.is_coalesced()]}
        tensors[dotted(path)] = leaf.detach()
        return {TENSOR: dotted(path)}

    savers = _savers(state)
    entries = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in savers.items()}
    entries[_SETTINGS] = {
        key: AS_BUILT[entry] if isinstance(entry, LRScheduler) else _flags(entry, AS_BUILT[entry])
        for key, entry in state.items()
        if isinstance(entry, LRScheduler | nn.Module | nn.Parameter) and entry in AS_BUILT
    }
    return tensors, map_leaves(take, entries, plain=True)


def put_together(state: State, tensors: dict[str, torch.Tensor], skeleton: dict[str, Any]) -> State:
    def put(_: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, dict):
            return leaf
        if TENSOR in leaf:
            return tensors[leaf[TENSOR]]
        *parts, coalesced = map_leaves(put, leaf[_SPARSE], skeleton_children)
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=True)

    restored = dict(state)
    # An evaluation or a new run wants only the weights.
    settings = {} if state.keys() == {"model"} else skeleton.get(_SETTINGS, {})
    for key, entry in _savers(state).items():
        value = map_leaves(put, skeleton[key], skeleton_children)
        if isinstance(entry, LRScheduler) and key in settings and entry in AS_BUILT:
            value = merge(settings[key], value, AS_BUILT[entry])
        if isinstance(entry, nn.Module) and (modes := settings.get(key, {}).get("training")):
            value = deepcopy(value)  # it was loaded in place, and `eval` may write to the weights
            set_modes(entry, {m: modes.get(name, m.training) for name, m in entry.named_modules()})
        if isinstance(entry, nn.Module):
            load_module(entry, value)
        elif hasattr(entry, "load_state_dict"):
            entry.load_state_dict(value)
        elif not _filled_in_place(entry, value):
            restored[key] = value
    for key, entry in restored.items():
        for flag, name, part in _flagged(entry):
            if name in (changed := settings.get(key, {}).get(flag, {})):
                setattr(part, flag, changed[name])
    return restored


def load_module(module: nn.Module, values: dict[str, Any]) -> None:
    """As load_state_dict, which takes no expanded tensor, and no buffer that steps have resized."""
    own = module.state_dict(keep_vars=True)  # a layer may save a tensor in a form of its own
    for prefix, layer in module.named_modules(remove_duplicate=False):
        for key, tensor in [*layer._parameters.items(), *layer._buffers.items()]:
            value = values.get(name := f"{prefix}.{key}" if prefix else key)
            if not isinstance(value, torch.Tensor) or own.get(name) is not tensor:
                continue
            if tensor is not None and (tensor.shape == value.shape or key in layer._buffers):
                values[name] = sync.make_room(tensor, value)
            elif key in layer._buffers:
                setattr(layer, key, torch.empty_like(value, device=device()))
    module.load_state_dict(values)


def note_settings(state: State) -> None:
    """Call it on the state that `init` returns."""
    for saver in _savers(state).values():
        if isinstance(by_name := getattr(saver, "by_name", saver), OptimizerState):
            note_as_built(by_name.optimizer, by_name.groups())
        elif isinstance(saver, LRScheduler):
            note_as_built(saver, saver.state_dict())
        elif isinstance(saver, nn.Module | nn.Parameter):
            note_as_built(saver, _flags(saver))


def inherit_as_built(old: Any, new: Any) -> None:
    """An entry that the run has replaced is still the old one when `init` makes it on resume."""
    old, new = (entry.optimizer if isinstance(entry, Descent) else entry for entry in (old, new))
    if old in AS_BUILT:
        AS_BUILT[new] = AS_BUILT[old]


def optimizers(state: State) -> dict[str, Optimizer]:
    """Returns each optimizer once, under its first key."""
    found: dict[Optimizer, str] = {}
    for key, entry in state.items():
        if isinstance(entry, Descent | Optimizer):
            found.setdefault(entry.optimizer if isinstance(entry, Descent) else entry, key)
    return {key: optimizer for optimizer, key in found.items()}


def bare_optimizers(state: State) -> dict[str, Optimizer]:
    """Returns the optimizers that have no Descent."""
    driven = [entry.optimizer for entry in state.values() if isinstance(entry, Descent)]
    return {key: each for key, each in optimizers(state).items() if each not in driven}


def owners(state: State) -> dict[str, torch.Tensor]:
    """Maps the prefix of each parameter's optimizer state to that parameter."""
    found: dict[str, torch.Tensor] = {}
    for key, saver in _savers(state).items():
        if isinstance(by_name := getattr(saver, "by_name", saver), OptimizerState):
            for name, param in {**by_name.known, **by_name.held()}.items():
                found[f"{key}.state.{name}"] = param
    return found


def named_tensors(state: State) -> dict[str, torch.Tensor]:
    """Returns the modules' parameters, and the tensors outside modules."""
    known: dict[str, torch.Tensor] = {}
    for path, leaf in leaves(state):
        if isinstance(leaf, nn.Module):
            known |= dict(leaf.named_parameters(prefix=dotted(path)))
        elif isinstance(leaf, torch.Tensor):
            known[dotted(path)] = leaf
    return known


def _savers(state: State) -> State:
    """Returns the entries, with optimizers that use the names of the state's parameters."""
    savers, known = dict(state), named_tensors(state)
    for key, entry in state.items():
        if isinstance(entry, Optimizer):
            savers[key] = OptimizerState(entry, known)
        elif isinstance(entry, Descent):
            entry.by_name.known = known
    return savers


def skeleton_children(value: Any) -> Mapping[Any, Any] | None:
    is_tensor = isinstance(value, dict) and (TENSOR in value or _SPARSE in value)
    return None if is_tensor else children(value)


def _flagged(entry: Any) -> list[tuple[str, str, Any]]:
    """Returns the flags that a state_dict leaves out, each with its owner's name and its owner."""
    if not isinstance(entry, nn.Module):
        return [("requires_grad", "", entry)] if isinstance(entry, nn.Parameter) else []
    params = [("requires_grad", name, param) for name, param in entry.named_parameters()]
    return params + [("training", name, layer) for name, layer in entry.named_modules()]


def _flags(entry: Any, unless: Mapping[str, Any] = {}) -> dict[str, dict[str, bool]]:
    """Leaves out the flags that have the same value in `unless`."""
    flags: dict[str, dict[str, bool]] = {}
    for flag, name, part in _flagged(entry):
        if (value := getattr(part, flag)) != unless.get(flag, {}).get(name):
            flags.setdefault(flag, {})[name] = value
    return flags


def _filled_in_place(entry: Any, value: Any) -> bool:
    """A tensor of the saved shape and dtype isn't replaced, because an optimizer may hold it."""
    if not (isinstance(entry, torch.Tensor) and isinstance(value, torch.Tensor)):
        return False
    if (
        entry.is_sparse
        or value.is_sparse
        or (entry.shape, entry.dtype) != (value.shape, value.dtype)
    ):
        return False
    value = sync.make_room(entry, value)
    entry.detach().copy_(value.detach())
    return True
