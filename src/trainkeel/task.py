"""What a researcher writes, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from trainkeel.data.source import Batch, DataSpec
from trainkeel.schedules import Schedule
from trainkeel.stats import Stats

__all__ = ["Setup", "State", "Task"]

# `state["model"]` is what gets evaluated and exported. The other entries are the task's own
# business, and all of them are checkpointed.
State = dict[str, Any]


class Task(Protocol):
    """Built from the `task` config, with a `setup` argument.

    It may also have `host_stats()`, and `after_init_from(state) -> state`, which is called once
    `run.init_from` has replaced the model's weights.
    """

    def init(self, rng: Any) -> State: ...

    def train_step(self, state: State, batch: Batch, rng: Any) -> tuple[State, Stats]: ...

    def eval_step(self, model: Any, batch: Batch) -> Stats: ...


@dataclass(frozen=True)
class Setup:
    data: DataSpec
    model: Callable[..., Any]  # the `model` config, with input_shape and num_classes filled in
    optimizer: Callable[..., Any]  # the `optimizer` config
    schedule: Schedule
    microbatches: int = 1
    precision: Literal["fp32", "bf16"] = "fp32"
    clip_norm: float | None = None
    sharding: Literal["replicated", "fsdp"] = "replicated"
    compile: bool = False
