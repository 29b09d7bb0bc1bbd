"""A task's state as named tensors, and a skeleton of plain data that says where they go.

An entry of the state is a tensor, plain data, or anything with `state_dict`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from trainkeel.backends.torch import as_built
from trainkeel.backends.torch.descent import Descent
from trainkeel.backends.torch.optimizer_state import OptimizerState
from trainkeel.base.tree import KeyPath, children, dotted, leaves, map_leaves
from trainkeel.task import State

_TENSOR, _SPARSE = "__tensor__", "__sparse__"
_SETTINGS = "_settings"  # an entry of the skeleton: see as_built.py
# An entry of the state to whether run.allow_changes may have changed what is frozen.
_MAY_DIFFER = WeakIdKeyDictionary()


def take_apart(state: State) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    tensors = {}

    def take(path: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.is_sparse:  # not coalesced, since that would change how later sums round
            indices, values = (
                take((*path, "indices"), leaf._indices()),
                take((*path, "values"), leaf._values()),
            )
            return {_SPARSE: [indices, values, tuple(leaf.shape), leaf.is_coalesced()]}
        tensors[dotted(path)] = leaf.detach()
        return {_TENSOR: dotted(path)}

    savers = _savers(state)
    entries = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in savers.items()}
    entries[_SETTINGS] = {
        key: as_built.SETTINGS[entry]
        if isinstance(entry, LRScheduler)
        else as_built.changed_flags(entry)
        for key, entry in state.items()
        if isinstance(entry, LRScheduler | nn.Module | nn.Parameter) and entry in as_built.SETTINGS
    }
    return tensors, map_leaves(take, entries, plain=True)


def put_together(state: State, tensors: dict[str, torch.Tensor], skeleton: dict[str, Any]) -> State:
    def put(_: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, dict):
            return leaf
        if _TENSOR in leaf:
            return tensors[leaf[_TENSOR]]
        *parts, coalesced = map_leaves(put, leaf[_SPARSE], _skeleton_children)
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=True)

    restored, settings = dict(state), skeleton.get(_SETTINGS, {})
    for key, entry in _savers(state).items():
        value = map_leaves(put, skeleton[key], _skeleton_children)
        if isinstance(entry, LRScheduler) and key in settings and entry in as_built.SETTINGS:
            value = as_built.merge(settings[key], value, as_built.SETTINGS[entry])
        if hasattr(entry, "load_state_dict"):
            entry.load_state_dict(value)
        elif not _filled_in_place(entry, value):
            restored[key] = value
    if state.keys() != {"model"}:  # an evaluation or a new run wants only the weights
        for key, entry in restored.items():
            if isinstance(entry, nn.Module | nn.Parameter):
                as_built.set_flags(entry, settings.get(key, {}))
    return restored


def note_as_built(state: State, model_may_differ: bool) -> None:
    """Call it on the state that `init` returns."""
    for key, saver in _savers(state).items():
        if isinstance(saver, Descent | OptimizerState):
            by_name = saver.by_name if isinstance(saver, Descent) else saver
            by_name.note_as_built()
            _MAY_DIFFER[by_name.optimizer] = model_may_differ
        elif isinstance(saver, LRScheduler):
            as_built.note(state[key], saver.state_dict())
        elif isinstance(saver, nn.Module | nn.Parameter):
            as_built.note(saver, as_built.flags(saver))


def inherit_as_built(old: Any, new: Any) -> None:
    """An entry that the run has replaced is still the old one when `init` makes it on resume."""
    old, new = (entry.optimizer if isinstance(entry, Descent) else entry for entry in (old, new))
    if old in as_built.SETTINGS:
        as_built.SETTINGS[new] = as_built.SETTINGS[old]


def optimizers(state: State) -> dict[str, Optimizer]:
    """Each one once, under its first key."""
    found: dict[Optimizer, str] = {}
    for key, entry in state.items():
        if isinstance(entry, Descent | Optimizer):
            found.setdefault(entry.optimizer if isinstance(entry, Descent) else entry, key)
    return {key: optimizer for optimizer, key in found.items()}


def owners(state: State) -> dict[str, torch.Tensor]:
    """Maps the prefix of each parameter's optimizer state to that parameter."""
    found: dict[str, torch.Tensor] = {}
    for key, saver in _savers(state).items():
        if isinstance(by_name := getattr(saver, "by_name", saver), OptimizerState):
            old = dict(enumerate(by_name.positions_in_format_1().values()))
            for name, param in (*by_name.known.items(), *by_name.held().items(), *old.items()):
                found[f"{key}.state.{name}"] = param
    return found


def _savers(state: State) -> State:
    """The entries, with optimizers made to use the names that parameters have in the state."""
    known: dict[str, torch.Tensor] = {}
    for path, leaf in leaves(state):
        if isinstance(leaf, nn.Module):
            known |= dict(leaf.named_parameters(prefix=dotted(path)))
        elif isinstance(leaf, torch.Tensor):
            known[dotted(path)] = leaf
    savers = dict(state)
    for key, entry in state.items():
        if isinstance(entry, Optimizer):
            savers[key] = OptimizerState(entry, known, False, _MAY_DIFFER.get(entry, False))
        elif isinstance(entry, Descent):
            entry.by_name.known = known
            entry.by_name.model_may_differ = _MAY_DIFFER.get(entry.optimizer, False)
    return savers


def _skeleton_children(value: Any) -> Mapping[Any, Any] | None:
    is_tensor = isinstance(value, dict) and (_TENSOR in value or _SPARSE in value)
    return None if is_tensor else children(value)


def _filled_in_place(entry: Any, value: Any) -> bool:
    """A tensor of the saved shape and dtype isn't replaced, because an optimizer may hold it."""
    tensors = isinstance(entry, torch.Tensor) and isinstance(value, torch.Tensor)
    return (
        tensors and not value.is_sparse and (entry.shape, entry.dtype) == (value.shape, value.dtype)
    )
