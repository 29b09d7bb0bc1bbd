"""Settings that both the config and the run can change: rates, what is frozen, layers' modes.

A checkpoint holds each as `init` built it and as the run left it. On resume, `init` builds it
again, so a difference between the two builds is the config's, and the rest is the run's.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainkeel.base.tree import map_leaves

SETTINGS = WeakIdKeyDictionary()  # an entry of the state to its settings as built


def note(entry: Any, settings: Any) -> None:
    SETTINGS[entry] = _copy(settings)


def merge(then: Any, saved: Any, now: Any) -> Any:
    """`saved`, with the change from `then` to `now`. A number that both changed is scaled."""
    if then == now:
        return saved
    if all(isinstance(value, dict) for value in (then, saved, now)):
        shared = then.keys() & now.keys()
        merged = {k: merge(then[k], v, now[k]) if k in shared else v for k, v in saved.items()}
        return now if _copy(saved) == then else now | merged
    if isinstance(saved, list | tuple) and type(then) is type(now) is type(saved):
        same_length = len(then) == len(saved) == len(now)
        return type(saved)(map(merge, then, saved, now)) if same_length else now
    if isinstance(saved, float | torch.Tensor) and then and isinstance(now, int | float):
        return now if isinstance(saved, float) and saved == then else saved * now / then
    return now


def flags(entry: nn.Module | nn.Parameter) -> dict[str, dict[str, bool]]:
    """What a module's state_dict leaves out."""
    return {
        flag: {name: getattr(part, flag) for name, part in parts.items()}
        for flag, parts in _flagged(entry).items()
    }


def changed_flags(entry: nn.Module | nn.Parameter) -> dict[str, dict[str, bool]]:
    built = SETTINGS.get(entry, {})
    return {
        flag: {name: value for name, value in now.items() if built[flag].get(name) != value}
        for flag, now in flags(entry).items()
        if flag in built
    }


def set_flags(entry: nn.Module | nn.Parameter, changed: dict[str, dict[str, bool]]) -> None:
    for flag, parts in _flagged(entry).items():
        for name, value in changed.get(flag, {}).items():
            if name in parts:
                setattr(parts[name], flag, value)


def _flagged(entry: nn.Module | nn.Parameter) -> dict[str, dict[str, Any]]:
    if isinstance(entry, nn.Parameter):
        return {"requires_grad": {"": entry}}
    return {
        "requires_grad": dict(entry.named_parameters()),
        "training": dict(entry.named_modules()),
    }


def _copy(settings: Any) -> Any:
    """With Python's numbers for arrays, so that it compares with ==."""
    return map_leaves(lambda _, v: v.tolist() if hasattr(v, "tolist") else v, settings, plain=True)
