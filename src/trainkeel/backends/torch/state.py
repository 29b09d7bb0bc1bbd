"""A task's state as named tensors, and a skeleton of plain data that says where they go.

An entry of the state is a tensor, plain data, or anything with `state_dict`.
"""

from collections.abc import Mapping
from typing import Any

import torch

from trainkeel.base.tree import KeyPath, children, dotted, map_leaves
from trainkeel.task import State

_TENSOR = "__tensor__"


def take_apart(state: State) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    tensors = {}

    def take(path: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        tensors[dotted(path)] = leaf.detach()
        return {_TENSOR: dotted(path)}

    entries = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
    return tensors, map_leaves(take, entries, plain=True)


def put_together(state: State, tensors: dict[str, torch.Tensor], skeleton: dict[str, Any]) -> State:
    def put(_: KeyPath, leaf: Any) -> Any:
        return tensors[leaf[_TENSOR]] if isinstance(leaf, dict) else leaf

    restored = dict(state)
    for key, entry in state.items():
        value = map_leaves(put, skeleton[key], _skeleton_children)
        if hasattr(entry, "load_state_dict"):
            entry.load_state_dict(value)
        elif not _filled_in_place(entry, value):
            restored[key] = value
    return restored


def _skeleton_children(value: Any) -> Mapping[Any, Any] | None:
    return None if isinstance(value, dict) and _TENSOR in value else children(value)


def _filled_in_place(entry: Any, value: Any) -> bool:
    """A tensor of the saved shape and dtype isn't replaced, because an optimizer may hold it."""
    tensors = isinstance(entry, torch.Tensor) and isinstance(value, torch.Tensor)
    return tensors and (entry.shape, entry.dtype) == (value.shape, value.dtype)


def owners(state: State) -> dict[str, torch.Tensor]:
    """Maps the prefix of each parameter's optimizer state to that parameter."""
    found: dict[str, torch.Tensor] = {}
    for key, entry in state.items():
        optimizer = getattr(entry, "optimizer", entry)
        if isinstance(optimizer, torch.optim.Optimizer):
            params = [param for group in optimizer.param_groups for param in group["params"]]
            found |= {f"{key}.state.{index}": param for index, param in enumerate(params)}
    return found
