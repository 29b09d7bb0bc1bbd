"""Parameter groups: which parameters each one takes, and the optimizer that updates them."""

import difflib
import math
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from trainkeel.base.errors import UsageError, listed
from trainkeel.config import schema
from trainkeel.config.build import factory


@dataclass
class Group:
    name: str  # empty for the parameters that no group takes
    make: Any  # the factory of its optimizer
    settings: schema.Group
    held: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)  # names and shapes

    def matches(self, name: str, shape: tuple[int, ...]) -> bool:
        globs, ndims = _as_list(self.settings.match, "*"), _as_list(self.settings.ndim, len(shape))
        return len(shape) in ndims and any(fnmatchcase(name, glob) for glob in globs)

    def inherited(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Returns the task's arguments to `setup.optimizer` that apply to this group."""
        own = self.settings.model_fields_set
        takes = self.make.takes if "_target_" in own else keys
        return {key: value for key, value in keys.items() if key in takes and key not in own}


class Groups:
    """A task may make several optimizers, so a group needs to match in only one of its models."""

    def __init__(self, config: schema.Optimizer, **offered: Any) -> None:
        node = config.model_dump(by_alias=True, exclude_unset=True, exclude={"groups"})
        self.rest = Group("", factory("optimizer", node, **offered), schema.Group())
        self.named = [_group(name, own, node, offered) for name, own in config.groups.items()]
        self.all = [self.rest, *self.named]

    def assign(self, name: str, shape: tuple[int, ...]) -> Group:
        """Gives a parameter to the first group that matches it."""
        group = next((group for group in self.named if group.matches(name, shape)), self.rest)
        group.held.add((name, tuple(shape)))
        return group

    def check(self) -> None:
        """Call it once the task has made its optimizers."""
        for group in self.named:
            if not group.held:
                raise UsageError(f"optimizer.groups.{group.name} {self._why_empty(group)}")
        if self.named and all(group.settings.frozen for group in self.all if group.held):
            raise UsageError("optimizer.groups freezes every parameter. Leave some to train.")

    def describe(self) -> str:
        lines = []
        for group in [*self.named, self.rest]:
            size = sum(math.prod(shape) for _, shape in group.held)
            keys = group.settings.model_dump(exclude_unset=True, exclude={"match", "ndim"})
            told = "".join(f", {key}={value}" for key, value in keys.items())
            title = f"Group {group.name}" if group.name else "In no group"
            names = listed(sorted(name for name, _ in group.held))
            lines.append(f"{title}: {size:,} parameters{told}\n  {names}".rstrip())
        return "\n".join(lines)

    def _why_empty(self, group: Group) -> str:
        seen = sorted(parameter for other in self.all for parameter in other.held)
        if not seen:
            return "has no effect, as the task doesn't use setup.optimizer. Leave it out."
        if any(group.matches(*parameter) for parameter in seen):
            return "matches only parameters that earlier groups take. Put it before them."
        shapes, wanted = dict(seen), " ".join(_as_list(group.settings.match, "")).replace("*", "")
        near = difflib.get_close_matches(wanted, shapes, n=5, cutoff=0)
        shown = ", ".join(f"{name} {shapes[name]}" for name in near)
        return f"matches no parameter. Change its match or ndim. The nearest names are {shown}."


def _group(name: str, settings: schema.Group, base: dict[str, Any], offered: Any) -> Group:
    """A group inherits the optimizer's keys, or with another `_target_`, the ones that it takes."""
    key = f"optimizer.groups.{name}"
    own = settings.model_dump(exclude_unset=True, exclude={"match", "ndim", "frozen"})
    if own.get("_target_", base["_target_"]) != base["_target_"]:
        takes = factory(key, own).takes
        base = {name: value for name, value in base.items() if name in takes}
    group = Group(name, factory(key, base | own, **offered), settings)
    if settings.match is None and settings.ndim is None:
        raise UsageError(f"{key} doesn't say which parameters it takes. Add +{key}.match=GLOB.")
    return group


def _as_list(value: Any, default: Any) -> list[Any]:
    return value if isinstance(value, list) else [default if value is None else value]
