"""An optimizer's state and groups under its parameters' names, where torch uses their positions."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from trainkeel.backends.torch import as_built, sync
from trainkeel.backends.torch.optimizers import KIND
from trainkeel.base.errors import UsageError
from trainkeel.base.tree import leaves, map_leaves

_PLAIN = type(None) | int | float | str | bytes | np.number | np.ndarray | torch.Tensor
# In torch's optimizers, these have their parameter's shape. Fused kernels don't check it.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "sum", "square_avg")
_STOCK = torch.optim.Adam | torch.optim.SGD | torch.optim.Adagrad | torch.optim.RMSprop


@dataclass
class OptimizerState:
    optimizer: torch.optim.Optimizer
    known: Mapping[str, torch.Tensor]  # the state's parameters, by name
    # These two tell what the positions in a format 1 checkpoint stand for.
    had_only_trainable: bool = False
    model_may_differ: bool = False

    def held(self) -> dict[str, torch.Tensor]:
        """The optimizer's parameters, in its order. One that has no name gets a number."""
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

    def note_as_built(self) -> None:
        as_built.note(self.optimizer, self.groups())

    def state_dict(self) -> dict[str, Any]:
        own, names = self.optimizer.state_dict(), dict(enumerate(self.held()))
        return own | {
            "state": {
                names.get(key, key): value for key, value in own["state"].items() if value != {}
            },
            "param_groups": self.groups(),
            "as_built": as_built.SETTINGS.get(self.optimizer),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        saved = saved if "as_built" in saved else self._from_format_1(saved)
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
                _undo_casts(self.optimizer.state[param], exact)

    def _check_kinds(self, saved: list[dict[str, Any]]) -> None:
        was, now = _kinds(saved), _kinds(self.groups())
        if moved := [name for name in now if was.get(name) not in (None, now[name])]:
            raise UsageError(
                f"{moved[0]} has been trained by {was[moved[0]]}, and can't go on with "
                f"{now[moved[0]]}. To keep the weights, start a new run with run.init_from."
            )

    def _restore_groups(self, then: Any, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Gives the groups the members that the run gave them, and returns each one's values."""
        now = as_built.SETTINGS.get(self.optimizer) or self.groups()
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
                values.append(_merge(then[source], saved[source], now[index]))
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
        if not self._fits(state, param):
            raise UsageError(
                f"The optimizer's saved state doesn't fit {name}: has the task's code changed? "
                "To keep the weights, start a new run with run.init_from."
            )

        def place(_: Any, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or leaf.shape != param.shape:
                return leaf
            if sync.is_sharded(param) and not sync.is_sharded(leaf):
                return sync.shard_tensor(leaf, like=param)
            return leaf if sync.is_sharded(param) else sync.whole(leaf)

        return map_leaves(place, state)

    def _fits(self, state: Any, param: torch.Tensor) -> bool:
        moments = [state.get(key) for key in _MOMENTS] if isinstance(self.optimizer, _STOCK) else []
        return all(moment is None or moment.shape == param.shape for moment in moments)

    def positions_in_format_1(self) -> dict[str, torch.Tensor]:
        held = self.held().items()
        return {k: p for k, p in held if p.requires_grad or not self.had_only_trainable}

    def _from_format_1(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Its state is by position, and a Descent's has no groups."""
        by_position = {k: v for k, v in saved["state"].items() if isinstance(k, int)}
        params, last = self.positions_in_format_1(), max(by_position, default=-1)
        if self.model_may_differ and by_position:
            names = self._only_match([by_position[key] for key in sorted(by_position)])
        elif last >= len(params) or (self.had_only_trainable and 0 <= last < len(params) - 1):
            names = None
        else:
            names = [list(params)[key] for key in sorted(by_position)]
        groups = self.groups()
        if names is None or len(old_groups := saved.get("param_groups", groups)) != len(groups):
            raise UsageError(
                "This checkpoint is from an earlier release, which saved the optimizer's state by "
                "position, and other parameters may be trainable now. Continue with the run's own "
                "model settings and no run.allow_changes until it has saved, then make the change."
            )
        state = {k: v for k, v in saved["state"].items() if k not in by_position}
        state |= dict(zip(names, map(by_position.get, sorted(by_position)), strict=True))
        groups = [
            old | {"params": new["params"]} for old, new in zip(old_groups, groups, strict=True)
        ]
        return saved | {"state": state, "param_groups": groups, "as_built": None}

    def _only_match(self, states: list[Any]) -> list[str] | None:
        """The parameters that these belong to, if their order and shapes leave one choice."""
        held = self.held()
        ids = {id(param) for param in held.values()}
        frozen = [
            p
            for p in self.known.values()
            if isinstance(p, torch.nn.Parameter) and not p.requires_grad
        ]
        if not self.had_only_trainable and any(id(param) not in ids for param in frozen):
            return None  # one of those may have been among them

        def earliest(states: list[Any], names: list[str]) -> list[Any]:
            left = iter(names)
            return [next((k for k in left if self._fits(state, held[k])), None) for state in states]

        first, last = earliest(states, list(held)), earliest(states[::-1], list(held)[::-1])
        return first if None not in first and first == last[::-1] else None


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


def _merge(then: dict[str, Any], saved: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    if "initial_lr" in then.keys() & now.keys():  # a scheduler may have started lr at 0
        then, now = (group | {"lr": group["initial_lr"]} for group in (then, now))
    shared = then.keys() & now.keys()
    kept = {
        k: v for k, v in saved.items() if k in now or k not in then
    }  # not a former group's name
    return {k: as_built.merge(then[k], v, now[k]) if k in shared else v for k, v in kept.items()}


def _undo_casts(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """torch casts state to its parameter's type, which would round a float32 copy of bfloat16."""
    for key in loaded.keys() & saved.keys():
        found = dict(leaves(loaded[key]))

        def exact(path: Any, leaf: Any, found: dict[Any, Any] = found) -> Any:
            if isinstance(leaf, torch.Tensor) and isinstance(found.get(path), torch.Tensor):
                return (
                    found[path] if found[path].dtype == leaf.dtype else leaf.to(found[path].device)
                )
            return leaf if isinstance(leaf, str) else found.get(path, leaf)

        loaded[key] = map_leaves(exact, saved[key])
