"""A task's state as named tensors, and a skeleton of plain data that says where they go.

An entry of the state is a tensor, plain data, or anything with `state_dict`.
"""

from collections.abc import Mapping
from typing import Any

import torch

from trainkeel.task import State

_TENSOR = "__tensor__"


def take_apart(state: State) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    tensors = {}

    def walk(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[name] = value.detach()
            return {_TENSOR: name}
        if isinstance(value, Mapping):
            return {key: walk(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [walk(item, f"{name}.{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        return value

    skeleton = {
        key: walk(entry.state_dict() if hasattr(entry, "state_dict") else entry, key)
        for key, entry in state.items()
    }
    return tensors, skeleton


def put_together(state: State, tensors: dict[str, torch.Tensor], skeleton: dict[str, Any]) -> State:
    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return (
                tensors[value[_TENSOR]]
                if _TENSOR in value
                else {k: walk(v) for k, v in value.items()}
            )
        return type(value)(map(walk, value)) if isinstance(value, list | tuple) else value

    restored = dict(state)
    for key, entry in state.items():
        if hasattr(entry, "load_state_dict"):
            entry.load_state_dict(walk(skeleton[key]))
        elif not _filled_in_place(entry, value := walk(skeleton[key])):
            restored[key] = value
    return restored


def _filled_in_place(entry: Any, value: Any) -> bool:
    """Such a tensor is kept, as an optimizer may hold it."""
    tensors = isinstance(entry, torch.Tensor) and isinstance(value, torch.Tensor)
    return tensors and (entry.shape, entry.dtype) == (value.shape, value.dtype)


def owners(state: State) -> dict[str, torch.Tensor]:
    """Each parameter, under the prefix that its optimizer state's names have."""
    found: dict[str, torch.Tensor] = {}
    for key, entry in state.items():
        optimizer = getattr(entry, "optimizer", entry)
        if isinstance(optimizer, torch.optim.Optimizer):
            params = [param for group in optimizer.param_groups for param in group["params"]]
            found |= {f"{key}.state.{index}": param for index, param in enumerate(params)}
    return found
