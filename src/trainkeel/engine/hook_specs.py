"""Building the hooks that a config names, and refusing one that wouldn't do what it seems to."""

import difflib
import inspect
import logging
from dataclasses import dataclass
from typing import Any

from trainkeel.base import trace, wire
from trainkeel.base.errors import UsageError, did_you_mean
from trainkeel.config.build import build
from trainkeel.config.schema import Config, Open

log = logging.getLogger(__name__)

EVENTS = {
    "on_start": ["run"],
    "after_step": ["run"],
    "after_evaluation": ["run", "metrics"],
    "on_finish": ["run"],
}
METHODS = EVENTS | {"state_dict": [], "load_state_dict": ["state"]}


@dataclass(frozen=True)
class Hook:
    name: str  # its key in the config, such as hooks.ema
    object: Any
    node: Open
    methods: frozenset[str]  # those that it has

    @property
    def identity(self) -> dict[str, str]:
        return {"name": self.name, "config": wire.digest(self.node.model_dump())}

    def is_due(self, step: int) -> bool:
        return step % trace.shorten(getattr(self.object, "every", 1)) == 0

    def phase(self, method: str) -> str:
        """What a failure in that method is reported as."""
        return f"{self.name} ({type(self.object).__name__}.{method})"


def build_hooks(task: Any, config: Config) -> list[Hook]:
    """The task comes first, since it may have a hook's methods too."""
    hooks = [_task_as_hook(task, config.task)]
    for name, node in config.hooks.items():
        hooks.append(_checked(f"hooks.{name}", build(f"hooks.{name}", node), node))
    for hook in hooks:
        every = getattr(hook.object, "every", 1)
        if "after_step" in hook.methods and not (type(every) is int and every > 0):
            raise UsageError(f"{hook.name}.every={every!r} must be a whole number above 0.")
        if "after_evaluation" in hook.methods and not config.evaluator.target:
            log.warning(f"With evaluator=none, {hook.name}'s after_evaluation is never called.")
    return hooks


def _task_as_hook(task: Any, node: Open) -> Hook:
    """Only warns, since a task has many methods of its own."""
    for name in _misspelt(task, EVENTS):
        log.warning(f"The loop never calls the task's {name}. {did_you_mean(name, EVENTS)}")
    methods = {name for name in EVENTS if callable(getattr(task, name, None))}
    for name in [name for name in methods if not _takes(task, name)]:
        methods.remove(name)
        log.warning(f"The task's {name} isn't called, as it doesn't take {EVENTS[name]}.")
    return Hook("task", task, node, frozenset(methods))


def _checked(key: str, hook: Any, node: Open) -> Hook:
    what = f"{key} ({type(hook).__name__})"
    methods = frozenset(name for name in METHODS if hasattr(hook, name))
    foreign = [n for n in _other_methods(hook) if n.startswith(("on_", "before_", "after_"))]
    for name in [*_misspelt(hook, METHODS), *foreign]:
        raise UsageError(
            f"{what} has a method {name}, which the loop never calls. "
            f"{did_you_mean(name, METHODS)} If it is a helper, name it _{name}."
        )
    if not methods & EVENTS.keys():
        raise UsageError(f"{what} would do nothing. Give it one of {', '.join(EVENTS)}.")
    if ("state_dict" in methods) != ("load_state_dict" in methods):
        raise UsageError(f"{what} needs both state_dict and load_state_dict, or neither.")
    for name in sorted(methods):
        if not _takes(hook, name):
            raise UsageError(f"{what} must have {name}({', '.join(['self', *METHODS[name]])}).")
    return Hook(key, hook, node, methods)


def _other_methods(hook: Any) -> list[str]:
    found = inspect.getmembers(type(hook), inspect.isfunction)
    return [name for name, _ in found if name not in METHODS and not name.startswith("_")]


def _misspelt(hook: Any, known: dict[str, list[str]]) -> list[str]:
    missing = [name for name in known if not hasattr(hook, name)]
    return [n for n in _other_methods(hook) if difflib.get_close_matches(n, missing, cutoff=0.8)]


def _takes(hook: Any, name: str) -> bool:
    try:
        inspect.signature(getattr(hook, name)).bind(*METHODS[name])
    except TypeError:
        return False
    return True
