"""What a researcher writes, and what it is given."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import MethodType
from typing import Any, Literal, NamedTuple, Protocol

from trainkeel.base.errors import UsageError
from trainkeel.data.source import Batch, DataSpec
from trainkeel.schedules import Schedule
from trainkeel.stats import Stats

__all__ = ["Setup", "State", "Task"]

# `state["model"]` is what gets evaluated and exported. The task decides what else is in it,
# and every entry is checkpointed.
State = dict[str, Any]
INDEX = "(index)"  # the key under which the rows' indices travel with a batch, outside the task
_STEP_METHODS = "loss", "metrics", "eval_step", "train_step"


class Task(Protocol):
    """Built from the `task` config, with a `setup` argument.

    It may also have `host_stats()`, a hook's methods, and `after_init_from(state) -> state`, which
    is called once `run.init_from` has replaced the model's weights. `train_step` may also name
    `step` and `index`, and `eval_step` those and `rng`.
    """

    def init(self, rng: Any) -> State: ...

    def train_step(self, state: State, batch: Batch, rng: Any) -> tuple[State, Stats]: ...

    def eval_step(self, model: Any, batch: Batch) -> Stats: ...


class StepInfo(NamedTuple):
    """What a task's methods may ask for by name. Under jit, these are traced."""

    rng: Any
    step: Any  # the number of the step that is being made, from 1, or that of the evaluated weights
    index: Any  # each row's place in its set, or None if no method of the task names it
    training: bool = True


current_step: ContextVar[StepInfo | None] = ContextVar("current_step", default=None)


class in_step:
    """Sets `current_step` within a `with`. A generator would take twice the calls, in each step."""

    def __init__(self, info: StepInfo) -> None:
        self._info = info

    def __enter__(self) -> None:
        self._token = current_step.set(self._info)

    def __exit__(self, *_: object) -> None:
        current_step.reset(self._token)


def named_arguments(function: Callable[..., Any], positional: int) -> tuple[str, ...]:
    """Which of `rng`, `step` and `index` a function names after its first arguments."""
    if isinstance(function, partial):
        names = named_arguments(function.func, positional + len(function.args))
        return names and tuple(name for name in names if name not in function.keywords)
    if isinstance(function, MethodType):
        return named_arguments(function.__func__, positional + 1)
    if hasattr(function, "__wrapped__"):
        return named_arguments(function.__wrapped__, positional)
    code = getattr(function, "__code__", None)
    return _names_in(code, positional) if code else ()


def call_with_info(function: Callable[..., Any], *args: Any, **own: Any) -> Any:
    """Also passes those of the current step's values that it names, or of `own` in their place."""
    if not (names := named_arguments(function, len(args))):
        return function(*args)
    given = (info._asdict() if (info := current_step.get()) else {}) | own
    return function(*args, **{name: given[name] for name in names if name in given})


def wants_index(task: Any) -> bool:
    methods = [getattr(task, name, None) for name in _STEP_METHODS]
    return any("index" in named_arguments(method, 2) for method in methods if method)


@lru_cache(1024)  # inspect.signature would take as long as a small model's step
def _names_in(code: Any, positional: int) -> tuple[str, ...]:
    names = code.co_varnames[
        min(positional, code.co_argcount) : code.co_argcount + code.co_kwonlyargcount
    ]
    return tuple(name for name in names if name in ("rng", "step", "index"))


def check_arguments(task: Any) -> None:
    """A default such as `step=0.01` shows that the name means something else to the task."""
    for method in filter(None, (getattr(task, name, None) for name in _STEP_METHODS)):
        for name in named_arguments(method, 2):
            found = inspect.signature(method).parameters[name]
            if repr(found.default) not in (
                "None",
                repr(found.empty),
                "0" if name == "step" else "",
            ):
                raise UsageError(
                    f"The task has a method with the argument {found}, but trainkeel passes its "
                    f"own {name}. Rename the argument, or remove its default."
                )


class LrScale:
    """Call it within a step for `run.lr_scale`. Under jit it gives a traced scalar."""

    value: Any = 1.0
    was_read = False  # so that a task which ignores it can be refused

    def __call__(self) -> Any:
        self.was_read = True
        return self.value


@dataclass(frozen=True)
class Setup:
    data: DataSpec
    model: Callable[..., Any]  # the `model` config, with input_shape and num_classes filled in
    optimizer: Callable[..., Any]  # the `optimizer` config
    schedule: Schedule
    microbatches: int = 1
    precision: Literal["fp32", "bf16"] = "fp32"
    clip_norm: float | None = None
    sharding: Literal["replicated", "fsdp", "hybrid"] = "replicated"
    compile: bool = False
    lr_scale: LrScale = field(default_factory=LrScale)
    is_logged: Callable[[], bool] = lambda: False  # whether this step gets a row; not under jit
    shard_size: int | None = None  # with hybrid sharding, the devices that share one copy
    remat: bool = False
    slices: int | None = None
