"""`optimizer.groups` on torch: an optimizer for each group, and all of them behind one."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainkeel.base.errors import UsageError
from trainkeel.config.groups import Group, Groups

# Keys that are added to a parameter group: its optimizer's place in a Combined, and its class.
_PART, KIND = "part", "optimizer"


@dataclass
class Grouped:
    """`setup.optimizer`, where the config has groups or its target takes the model."""

    groups: Groups

    def __call__(self, model: nn.Module, **keys: Any) -> Optimizer:
        if not isinstance(model, nn.Module):
            raise UsageError(
                "This optimizer config goes by the parameters' names. In the task, call "
                "setup.optimizer(model) in place of setup.optimizer(model.parameters())."
            )
        members: dict[str, list[nn.Parameter]] = {}
        for name, param in model.named_parameters():
            if param.is_floating_point() or param.is_complex():
                members.setdefault(self.groups.assign(name, param.shape).name, []).append(param)
        taking = [group for group in self.groups.all if group.name in members]
        parts = [_make(group, members[group.name], model, keys) for group in taking]
        if "" not in members:  # train/lr is the first group's rate, and should be optimizer.lr
            lr = (self.groups.rest.make.keywords | keys)["lr"]
            parts.insert(0, torch.optim.SGD([{"params": []}], lr))
        return Combined(parts) if self.groups.named else parts[0]


class Combined(Optimizer):
    """Several optimizers as one, with all their groups. A group added later goes to the first."""

    parts: list[Optimizer]

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.parts = [p for o in optimizers for p in (o.parts if isinstance(o, Combined) else [o])]
        super().__init__([group for part in self.parts for group in part.param_groups], {})
        self.defaults = self.parts[0].defaults | {_PART: 0, KIND: type(self.parts[0]).__name__}
        for index, part in enumerate(self.parts):
            if needs_closure(part) or part.state_dict().keys() != {"state", "param_groups"}:
                raise UsageError(
                    f"{type(part).__name__} needs a closure or has a state_dict of its own, so it "
                    "can't work beside other optimizers. Leave out optimizer.groups."
                )
            for group in part.param_groups:
                group.update({_PART: index, KIND: type(part).__name__})

    def step(self) -> None:
        for index, part in enumerate(self.parts):
            part.param_groups = [group for group in self.param_groups if group[_PART] == index]
            getattr(part, "quick_step", part.step)()

    def state_dict(self) -> dict[str, Any]:
        """What a part keeps for no one parameter is saved as INDEX/KEY."""
        self.state = {
            key if isinstance(key, torch.Tensor) else f"{index}/{key}": value
            for index, part in enumerate(self.parts)
            for key, value in part.state.items()
        }
        return super().state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        owners = {param: group[_PART] for group in self.param_groups for param in group["params"]}
        for key, value in self.state.items():
            index, key = key.split("/", 1) if isinstance(key, str) else (owners[key], key)
            self.parts[int(index)].state[key] = value


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _make(group: Group, params: list[Any], model: nn.Module, keys: dict[str, Any]) -> Optimizer:
    offered = {"model": model} if "model" in group.make.takes else {}
    optimizer = group.make(list(params), **offered, **group.inherited(keys))
    for own in optimizer.param_groups if group.name else ():
        own.update(name=group.name, frozen=group.settings.frozen)
    for param in params if group.settings.frozen else ():
        param.requires_grad_(False)  # it stays in the optimizer, so that it can thaw
    return optimizer
