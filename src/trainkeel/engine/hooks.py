"""Building and checking the hooks, calling them, and the `run` that they are given."""

import difflib
import inspect
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from trainkeel.base import trace, wire
from trainkeel.base.arrays import is_array
from trainkeel.base.errors import RunError, UsageError, did_you_mean
from trainkeel.base.rng import seed_for_step
from trainkeel.config.build import build
from trainkeel.config.schema import Config, Open
from trainkeel.stats import Summary
from trainkeel.task import State

if TYPE_CHECKING:
    from trainkeel.engine.trainer import Trainer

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


class LiveRun:
    """What a hook sees of the run. docs/hooks.md describes each member."""

    # With slots, setting a misspelt attribute raises.
    __slots__ = ("_phase", "_save", "_stop", "_take_back", "_trainer", "lr_scale")

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def _begin_call(self, phase: str) -> None:
        self._phase, self.lr_scale = phase, self._trainer.progress.lr_scale
        self._save = self._stop = False
        self._take_back: Callable[[State], State] | None = None

    @property
    def step(self) -> int:
        return self._trainer.progress.step

    @property
    def rank(self) -> int:
        return self._trainer.runtime.peers.rank

    @property
    def replaying(self) -> bool:
        """True while past steps are made again, when a hook should tell nobody of them."""
        return self._trainer.replaying

    @property
    def task(self) -> Any:
        return self._trainer.task

    @property
    def eval_sets(self) -> Mapping[str, Any]:
        evaluation = self._trainer.evaluation
        return MappingProxyType(evaluation.sets if evaluation else {})

    @property
    def path(self) -> Path:
        return self._trainer.path

    @property
    def state(self) -> State:
        trainer = self._trainer
        self._take_back = self._take_back or trainer.runtime.expose_state(trainer.flush())
        return trainer.state

    @state.setter
    def state(self, state: State) -> None:
        _ = self.state
        self._trainer.state = state

    @property
    def weights(self) -> Mapping[str, Any]:
        """The model's arrays by name. They aren't copies, so the next step overwrites them."""
        trainer = self._trainer
        return MappingProxyType(trainer.runtime.arrays.parameters(trainer.flush()))

    @property
    def losses(self) -> dict[int, float]:
        """The training loss of each of the latest steps. Reading it waits for the device."""
        self._trainer.read_stats()
        self._trainer.activity.enter(self._phase)
        return dict(self._trainer.progress.losses)

    def log(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if key == "step" or not isinstance(key, str):
                raise RunError(f"run.log can't take the key {key!r}. Use a name such as 'my/loss'.")
            if not (is_array(value) or isinstance(value, Real | str | Summary | None)):
                raise RunError(f"run.log got a {type(value).__name__} for {key}. Give it a number.")
        self._trainer.log(values, from_hook=True)
        if "after_evaluation" in self._phase and self._trainer.config.train.monitor in values:
            self._trainer.note_logged_metric(values[self._trainer.config.train.monitor])

    def request_save(self) -> None:
        self._save = True

    def request_stop(self) -> None:
        self._stop = True

    def evaluate(self, name: str, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Evaluates the model with these arrays in place of its own, and logs eval/NAME/..."""
        if not self._phase.endswith(("after_evaluation)", "on_finish)")):
            # A signal ends an evaluation early. Those two methods are then called again.
            raise RunError("run.evaluate is for after_evaluation and on_finish only.")
        with self._using(name, weights) as state:
            return self._trainer.evaluate(state, name)

    def export(self, name: str, weights: Mapping[str, Any]) -> None:
        """Writes NAME.safetensors: the model with these arrays in place of its own."""
        with self._using(name, weights) as state:
            self._trainer.export(name, state)

    @contextmanager
    def _using(self, name: str, weights: Mapping[str, Any]) -> Iterator[State]:
        trainer, own = self._trainer, self.weights
        if not re.fullmatch(r"[\w-]+", name) or name in ("model", "best"):
            raise RunError(f"{name!r} can't name weights. Use a word other than model and best.")
        if not weights:
            raise RunError(f"it gave no arrays for {name}.")
        for key, array in weights.items():
            if key not in own:
                raise RunError(f"the model has no array {key}. {did_you_mean(key, own)}")
            if tuple(array.shape) != (shape := tuple(own[key].shape)):
                raise RunError(f"{key} has shape {tuple(array.shape)}, but the model's is {shape}.")
        weights = {key: _as_type_of(own[key], array) for key, array in weights.items()}
        with trainer.runtime.arrays.using_weights(trainer.state, weights) as state:
            yield state
        trainer.activity.enter(self._phase)


def call_hooks(run: LiveRun, hooks: list[Hook], method: str, *dicts: dict[str, Any]) -> bool:
    """Calls `method` on those that have it. Returns whether one asked for a save, on any rank."""
    trainer, save = run._trainer, False
    for hook in (hook for hook in hooks if method in hook.methods):
        run._begin_call(hook.phase(method))
        trainer.activity.enter(run._phase)
        trainer.runtime.reseed(run.step, hook.name, method)
        seed_for_step(trainer.config.seed, run.step, hook.name, method)
        entries = set(trainer.state)
        getattr(hook.object, method)(run, *map(dict, dicts))
        if odd := entries ^ trainer.state.keys():  # a resume restores only what `init` makes
            raise RunError(f"it added or dropped the state's {min(odd)}. Keep that on the hook.")
        if run._take_back:
            trainer.state = run._take_back(trainer.state)
            if odd := trainer.progress.shapes.keys() ^ run.weights.keys():
                raise RunError(
                    f"it added or dropped the model's {min(odd)}, which a resume couldn't "
                    "restore. Make that change where the model is built."
                )
        save |= _agree_on_requests(hook, run)
        trainer.activity.enter("step")
    return save


def _as_type_of(own: Any, array: Any) -> Any:
    """An average may be kept wider than the model. torch casts as it copies, and JAX would warn."""
    return array.astype(own.dtype) if hasattr(own, "astype") and hasattr(array, "astype") else array


def _agree_on_requests(hook: Hook, run: LiveRun) -> bool:
    """What the hook asked for on any rank holds on all. Returns whether that is a save."""
    trainer, scale = run._trainer, float(run.lr_scale)
    if not 0 <= scale < math.inf:
        raise RunError(f"run.lr_scale={scale} must be a finite number, 0 or more.")
    # Entering the phase again tells the watchdog that this rank is ahead of one still inside.
    trainer.activity.enter(run._phase)
    asked = trainer.peers.tally(run._phase, [run._save, run._stop, scale])
    saves, stops, scales = zip(*(group.value for group in asked), strict=True)
    if len(changed := sorted(set(scales) - {trainer.progress.lr_scale})) > 1:
        raise RunError(f"ranks set run.lr_scale to different values: {changed[:8]}")
    if changed:
        trainer.progress.lr_scale = changed[0]
    if any(stops):
        trainer.progress.stopped_by = trainer.progress.stopped_by or hook.identity
    return any(saves)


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
