"""An optimizer's state and groups under its parameters' names, where torch uses their positions.

Both the config and the run can change a setting such as a rate. So a checkpoint holds it as `init`
built it, and as the run left it. On resume, `init` builds it again: a difference between the two
builds is the config's, and the rest is the run's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.optimizers import KIND
from trainkeel.base.errors import UsageError
from trainkeel.base.tree import leaves, map_leaves
from trainkeel.run import migrate

AS_BUILT = WeakIdKeyDictionary()  # the settings of each entry of the state, as `init` built it
_PLAIN = type(None) | int | float | str | bytes | np.number | np.ndarray | torch.Tensor
# In torch's optimizers, these have their parameter's shape. Fused kernels don't check it.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "sum", "square_avg")
_STOCK = torch.optim.Adam | torch.optim.SGD | torch.optim.Adagrad | torch.optim.RMSprop


@dataclass
class OptimizerState:
    optimizer: torch.optim.Optimizer
    known: Mapping[str, torch.Tensor]  # the state's parameters, by name
    # A migration needs these two, to tell which parameter each position stood for.
    from_config: bool = False
    allow_changes: ClassVar[list[str] | str] = []

    def held(self) -> dict[str, torch.Tensor]:
        """Returns the optimizer's parameters, in order. One with no name gets a number."""
        names = {id(param): name for name, param in reversed(list(self.known.items()))}
        numbered = (f"unnamed{number}" for number in count())
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        return {names.get(id(param)) or next(numbered): param for param in params}

    def groups(self) -> list[dict[str, Any]]:
        """A value that isn't plain data, such as a function, is left to `init`."""
        names = {id(param): name for name, param in self.held().items()}
        return [
            {KIND: type(self.optimizer).__name__}
            | {k: v for k, v in group.items() if all(isinstance(x, _PLAIN) for _, x in leaves(v))}
            | {"params": [names[id(param)] for param in group["params"]]}
            for group in self.optimizer.param_groups
        ]

    def state_dict(self) -> dict[str, Any]:
        own, names = self.optimizer.state_dict(), dict(enumerate(self.held()))
        state = {names.get(key, key): value for key, value in own["state"].items() if value != {}}
        as_built = AS_BUILT.get(self.optimizer)
        return own | {"state": state, "param_groups": self.groups(), "as_built": as_built}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        names = [k for k, p in self.held().items() if p.requires_grad or not self.from_config]
        saved = migrate.torch_optimizer(saved, names, self.groups(), self.allow_changes)
        self._check_kinds(saved["param_groups"])
        values = self._restore_groups(saved["as_built"], saved["param_groups"])
        own, held = self.optimizer.state_dict(), self.held()
        state, positions = {}, {name: position for position, name in enumerate(held)}
        left_out = {name for group in saved["param_groups"] for name in group["params"]}
        for name, value in saved["state"].items():
            if name in held:
                state[positions[name]] = self._placed(value, name, held[name])
            elif name not in left_out:  # what the optimizer keeps for no one parameter
                state[name] = value
        groups = [
            group | {key: value for key, value in new.items() if key not in ("params", KIND)}
            for group, new in zip(own["param_groups"], values, strict=True)
        ]
        rest = {key: value for key, value in saved.items() if key != "as_built"}
        self.optimizer.load_state_dict(rest | {"state": state, "param_groups": groups})
        for name, param in held.items():
            if isinstance(exact := state.get(positions[name]), dict):
                loaded = self.optimizer.state[param]
                loaded.update({k: _undo_casts(loaded[k], exact[k]) for k in loaded if k in exact})

    def _check_kinds(self, saved: list[dict[str, Any]]) -> None:
        was, now = _kinds(saved), _kinds(self.groups())
        if moved := [name for name in now if was.get(name) not in (None, now[name])]:
            raise UsageError(
                f"{moved[0]} has been trained by {was[moved[0]]}, and can't go on with "
                f"{now[moved[0]]}. To keep the weights, start a new run with run.init_from."
            )

    def _restore_groups(self, then: Any, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Gives the groups the members that the run gave them, and returns each one's values."""
        now = AS_BUILT.get(self.optimizer) or self.groups()
        then, groups = then or now, self.optimizer.param_groups
        known = {**self.known, **self.held()}
        if _members(then) == _members(now):
            if _members(saved) != _members(self.groups()):
                self._regroup(saved, known)
            sources: list[int | None] = list(range(len(saved)))
        else:  # the config has regrouped them. A group goes on from the one it shares most with
            sources = [_nearest(group, saved) for group in now]
            for index in range(len(then), len(saved)):  # those that the run added
                if names := [name for name in saved[index]["params"] if name not in self.held()]:
                    self.optimizer.add_param_group({"params": _look_up(names, known)})
                    sources.append(index)
        values: list[dict[str, Any]] = []
        for index, source in zip(range(len(groups)), sources, strict=True):
            if source is None:
                values.append({})
            elif source < len(then) and index < len(now):
                values.append(_merge_group(then[source], saved[source], now[index]))
            else:
                values.append(saved[source])
        return values

    def _regroup(self, saved: list[dict[str, Any]], known: dict[str, torch.Tensor]) -> None:
        groups = self.optimizer.param_groups
        templates = [*groups, *[self.optimizer.defaults] * len(saved)]
        groups[:] = [
            template | {"params": _look_up(group["params"], known)}
            for template, group in zip(templates, saved, strict=False)
        ]

    def _placed(self, state: Any, name: str, param: torch.Tensor) -> Any:
        moments = [state.get(key) for key in _MOMENTS] if isinstance(self.optimizer, _STOCK) else []
        if any(moment is not None and moment.shape != param.shape for moment in moments):
            raise UsageError(
                f"The optimizer's saved state doesn't fit {name}: has the task's code changed? "
                "To keep the weights, start a new run with run.init_from."
            )

        def place(_: Any, leaf: Any) -> Any:
            has_its_shape = isinstance(leaf, torch.Tensor) and leaf.shape == param.shape
            return sync.placed_like(leaf, param) if has_its_shape else leaf

        return map_leaves(place, state)


def note_as_built(entry: Any, settings: Any) -> None:
    AS_BUILT[entry] = _copy(settings)


def merge(then: Any, saved: Any, now: Any) -> Any:
    """Returns `saved`, changed as from `then` to `now`. A number that both changed is scaled."""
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


def _copy(settings: Any) -> Any:
    """Arrays become Python's numbers, so that the copy compares with ==."""
    return map_leaves(lambda _, v: v.tolist() if hasattr(v, "tolist") else v, settings, plain=True)


def _members(groups: list[dict[str, Any]]) -> list[list[str]]:
    return [group["params"] for group in groups]


def _kinds(groups: list[dict[str, Any]]) -> dict[str, str | None]:
    return {name: group.get(KIND) for group in groups for name in group["params"]}


def _nearest(group: dict[str, Any], saved: list[dict[str, Any]]) -> int | None:
    shared = [len(set(group["params"]) & set(names)) for names in _members(saved)]
    return shared.index(max(shared)) if any(shared) else None


def _look_up(names: list[str], known: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    if missing := [name for name in names if name not in known]:
        raise UsageError(
            f"The saved optimizer has a parameter, {missing[0]}, that the task's init doesn't "
            "make. Make it there, and keep it in the state."
        )
    return [known[name] for name in names]


def _merge_group(
    then: dict[str, Any], saved: dict[str, Any], now: dict[str, Any]
) -> dict[str, Any]:
    if "initial_lr" in then.keys() & now.keys():  # a scheduler may have started lr at 0
        then, now = (group | {"lr": group["initial_lr"]} for group in (then, now))
    shared = then.keys() & now.keys()
    kept = {k: v for k, v in saved.items() if k in now or k not in then}  # not a former `name`
    return {k: merge(then[k], v, now[k]) if k in shared else v for k, v in kept.items()}


def _undo_casts(loaded: Any, saved: Any) -> Any:
    """torch casts state to its parameter's type, which would round a float32 copy of bfloat16."""
    found = dict(leaves(loaded))

    def exact(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and isinstance(cast := found.get(path), torch.Tensor):
            return cast if cast.dtype == leaf.dtype else leaf.to(cast.device)
        return leaf if isinstance(leaf, str) else found.get(path, leaf)

    return map_leaves(exact, saved)
