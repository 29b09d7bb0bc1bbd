"""The `optimizer` group's targets, `optimizer.groups`, and the factor on the learning rates.

The factor holds only during `step`, so a scheduler or a hook sees and sets the rate without it.
"""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainkeel.backends.torch import sync
from trainkeel.base.errors import RunError, UsageError
from trainkeel.config.groups import Group, Groups
from trainkeel.task import LrScale

# Keys that are added to a parameter group.
_PART, KIND = "part", "optimizer"  # its optimizer's place in a Combined, and that one's class
_OWN, _USED = "unscaled_lr", "used_lr"  # the first is there only during a step
ParamGroups = list[dict[str, Any]]
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a CPU converts a number for each tensor


class AdamW(torch.optim.AdamW):
    _has_hooks = False

    def register_step_pre_hook(self, hook: Any) -> Any:
        self._has_hooks = True
        return super().register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> Any:
        self._has_hooks = True
        return super().register_step_post_hook(hook)

    def quick_step(self) -> None:
        """`step`, without the wrappers and checks that a small model's update would feel."""
        if self._has_hooks or "step" in self.__dict__:  # a scheduler wraps it, to see that it ran
            self.step()
            return
        work: dict[Any, list[Any]] = {}  # a kernel takes one dtype, on one device
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                state = self.state[param]
                if not state or grad.is_sparse or not group["fused"] or group["amsgrad"]:
                    self.step()  # which makes the state
                    return
                row = param, grad, state["exp_avg"], state["exp_avg_sq"], state["step"]
                work.setdefault((index, param.dtype, param.get_device()), []).append(row)
        for (index, _, _), rows in work.items():
            group, (*tensors, steps) = self.param_groups[index], zip(*rows, strict=True)
            # These two are all that `step` comes to. The tests compare the results bit for bit.
            with torch.set_grad_enabled(False):
                torch._foreach_add_(steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)
                torch._fused_adamw_(
                    *tensors,
                    [],
                    steps,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                )


def adamw(
    params: Iterable[Any],
    lr: float,
    weight_decay: float = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> Optimizer:
    """`params` are tensors or groups, as for any optimizer of torch's."""
    optimizer = AdamW(params, lr, (float(b1), float(b2)), eps, weight_decay, fused=True)
    Optimizer.register_step_pre_hook(optimizer, _fit_for_fusing)
    return optimizer


def sgd(
    params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.0
) -> Optimizer:
    optimizer = torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay, fused=True)
    optimizer.register_step_pre_hook(_fit_for_fusing)
    return optimizer


def _fit_for_fusing(optimizer: Optimizer, *_: Any) -> None:
    """The fused kernels take dense real tensors, with momentum for all of them or for none."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            if grad.is_sparse:
                param.grad = grad.to_dense()
            if not _can_fuse(param, optimizer):
                group["fused"] = False
            if group.get("momentum") and not group["dampening"] and not optimizer.state[param]:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def _can_fuse(param: torch.Tensor, optimizer: Optimizer) -> bool:
    if isinstance(optimizer, AdamW):
        return not param.is_complex()
    # Fused SGD takes no sharded tensor, and on a CPU it gets 16-bit ones wrong without an error.
    return param.dtype in (torch.float32, torch.float64) and not sync.is_sharded(param)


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
        for part in self.parts:
            part.state.clear()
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


def scale_rates(optimizer: Optimizer, factor: float) -> ParamGroups:
    """Returns the groups for `unscale_rates`, less any that a wrapping optimizer has scaled."""
    groups = []
    for group in optimizer.param_groups:
        if (own := group.get("lr")) is None:
            if factor != 1:
                raise RunError(
                    f"{type(optimizer).__name__} has no lr for the schedule or run.lr_scale to "
                    "multiply. Give it one, or set schedule=constant and schedule.warmup_steps=0."
                )
        elif _OWN not in group:
            group[_OWN] = own
            group["lr"] = group[_USED] = own * factor
            groups.append(group)
    return groups


def unscale_rates(groups: ParamGroups, factor: float) -> None:
    for group in groups:
        own = group.pop(_OWN)
        set_its_own = group["lr"] is not group[_USED]
        group["lr"] = group["lr"] / factor if set_its_own and factor else own


def used_rates(optimizers: Mapping[str, Optimizer]) -> dict[str, float]:
    """The first group's is "lr". Another's is "lr/NAME" if it has a name or another rate."""
    rates: dict[str, float] = {}
    for position, (key, optimizer) in enumerate(optimizers.items()):
        for index, group in enumerate(groups := optimizer.param_groups):
            if _USED not in group:  # it has made no step yet
                continue
            if "name" in group and group["name"] in (g.get("name") for g in groups[:index]):
                continue  # a group of the config, which Muon has divided
            is_frozen = group.get("frozen") and all(param.grad is None for param in group["params"])
            rate = 0.0 if is_frozen else float(group[_USED])
            if position == index == 0:
                rates["lr"] = rate
            if "name" in group or rate != rates.get("lr"):
                name = group.get("name", f"{key}.{index}" if index else key)
                rates[f"lr/{key}.{name}" if f"lr/{name}" in rates else f"lr/{name}"] = rate
    return rates


def without_rates(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "lr", _USED)}


class SharedLrScale(LrScale):
    """Also reaches optimizers that have no Descent, unless the task applies it by itself."""

    _called_by_task = False

    def __call__(self) -> Any:
        self._called_by_task = True
        return super().__call__()

    def apply_to(self, optimizer: Optimizer) -> None:
        pending: list[tuple[ParamGroups, float]] = []  # a subclass's step may call the hooks again

        def before(*_: Any) -> None:
            factor = 1.0 if self._called_by_task else self.value
            pending.append((scale_rates(optimizer, factor), factor))

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(lambda *_: unscale_rates(*pending.pop()))
        self.was_read = True
