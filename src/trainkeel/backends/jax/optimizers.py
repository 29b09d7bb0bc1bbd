"""The `optimizer` config's targets and groups, and how the schedule and `run.lr_scale` apply."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainkeel.backends.jax.arrays import named, path_name
from trainkeel.config.groups import Groups
from trainkeel.schedules import Schedule
from trainkeel.task import LrScale, State, current_step

log = logging.getLogger(__name__)

Injected = optax.InjectHyperparamsState | optax.InjectStatefulHyperparamsState
Plateau = optax.contrib.ReduceLROnPlateauState
_REST = "(rest)"  # the label of the parameters that no group takes


def adamw(
    schedule: optax.Schedule,
    lr: float,
    weight_decay: float = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    return optax.adamw(lambda n: lr * schedule(n), b1, b2, eps, weight_decay=weight_decay)


def sgd(
    schedule: optax.Schedule, lr: float, weight_decay: float = 0.0, momentum: float = 0.0
) -> optax.GradientTransformation:
    descend = optax.sgd(lambda n: lr * schedule(n), momentum)
    return optax.chain(optax.add_decayed_weights(weight_decay), descend)


@dataclass
class Grouped:
    """`setup.optimizer` for a config with groups. It builds one optax.partition."""

    groups: Groups
    rates: "Rates"
    schedule: Schedule

    def __call__(self, schedule: Any = None, **keys: Any) -> optax.GradientTransformation:
        parts = {}
        for group in self.groups.all:
            make = _frozen if group.settings.frozen else group.make
            own = {"lr": 0.0} if group.settings.frozen else group.inherited(keys)
            configured = self.rates.configured(make, self.schedule, group.name)
            parts[group.name or _REST] = configured(schedule, **own)
        return optax.partition(parts, lambda params: jax.tree.map_with_path(self._label, params))

    def is_frozen(self, name: str, array: jax.Array) -> bool:
        return self.groups.assign(name, array.shape).settings.frozen

    def _label(self, path: jax.tree_util.KeyPath, array: jax.Array) -> str:
        return self.groups.assign(path_name(path), array.shape).name or _REST


def _frozen(**_: Any) -> optax.GradientTransformation:
    return optax.set_to_zero()


class Rates(LrScale):
    """The config's optimizer gets the factor through its schedule, which is right for any rule.

    The rate of one's own optimizer can't be reached, so `Descent` scales its updates.
    """

    def __init__(self) -> None:
        # Each group's rate as a function of the count of updates, for each optimizer in use.
        self._configured: dict[str, list[Callable[[int], Any]]] = defaultdict(list)
        self._readers: set[str] = set()  # of the factor, in the trace: "task" or "schedule"
        self._covered: set[str] = set()  # parameters that the config's optimizer has updated
        self._scales_updates = self._configured_injects = self._warned = False

    def __call__(self) -> Any:
        self._readers.add("task")
        return super().__call__()

    def configured(self, make: Any, default: Schedule, group: str = "") -> Callable[..., Any]:
        """Wraps the `optimizer` config. Its `schedule` becomes optional, and is then the run's."""

        def optimizer(schedule: Any = None, **keys: Any) -> Any:
            schedule = schedule or by_run_step(default)
            lr = keys["lr"] if "lr" in keys else make.keywords["lr"]
            tx = make(schedule=partial(self._scaled, schedule), **keys)

            def init(params: Any) -> Any:
                self._configured[group].append(lambda n: lr * schedule(n))  # only now is it in use
                state = tx.init(params)
                self._configured_injects |= any(isinstance(p, Injected) for _, p in _parts(state))
                return state

            @wraps(tx.update)
            def update(updates: Any, *args: Any, **extras: Any) -> Any:
                with self._noting_readers() as readers:
                    result = tx.update(updates, *args, **extras)
                self._readers |= readers
                if readers:
                    self._covered |= named(updates).keys()
                return result

            if isinstance(tx, optax.GradientTransformation):
                return tx._replace(init=init, update=update)
            tx_with_methods = copy.copy(tx)  # such as optax.MultiSteps
            tx_with_methods.init, tx_with_methods.update = init, update
            return tx_with_methods

        return optimizer

    def scale(self, update: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
        """Calls an optimizer's `update`, and scales the updates that the factor hasn't reached."""
        self._covered = set()
        with self._noting_readers() as readers:
            updates, state = update()
        if "task" in readers or not self._covered <= updates.keys():  # or they were flattened
            return updates, state
        self._scales_updates |= not (self._covered and self._configured_injects)
        rest = {name: array for name, array in updates.items() if name not in self._covered}
        return updates | times(rest, super().__call__()), state

    def used(self, state: State, factor: float) -> dict[str, float]:
        """Returns the current step's rates, as far as the optimizers' state shows them."""
        if factor != 1 and len(self._readers) > 1 and not self._warned:
            self._warned = True
            log.warning(
                "setup.optimizer() already follows run.lr_scale, and the task reads that too. "
                "Don't multiply that optimizer's updates by it again."
            )
        parts = list(_parts(state))
        on_top = factor if self._scales_updates else 1.0
        rates = {
            name: _number(part.hyperparams["learning_rate"]) * on_top
            for name, part in parts
            if isinstance(part, Injected) and part.hyperparams["learning_rate"].ndim == 0
        }
        # A schedule of the task's own follows its optimizer's count.
        counts = {_number(p.count) for _, p in parts if isinstance(p, optax.ScaleByScheduleState)}
        for group in self._configured:
            found = {rate for count in counts for rate in self._rates_after(group, int(count) - 1)}
            if len(found) == 1:
                rates[group] = found.pop() * factor
        plateaus = [_number(part.scale) for _, part in parts if isinstance(part, Plateau)]
        if len(rates) == 1:
            return {"lr": math.prod([*rates.values(), *plateaus])}
        # With several rates, nothing says which of them a plateau lowers.
        return {} if plateaus else {f"lr/{name}".rstrip("/"): rate for name, rate in rates.items()}

    @contextmanager
    def _noting_readers(self) -> Iterator[set[str]]:
        """Collects those that read the factor inside the block, apart from the ones outside it."""
        outer, self._readers = self._readers, set()
        try:
            yield self._readers
        finally:
            self._readers = outer

    def _scaled(self, schedule: Callable[[Any], Any], count: Any) -> Any:
        with self._noting_readers() as readers:  # the task's schedule may apply the factor itself
            value = schedule(count)
        self._readers.add("schedule")
        return value if readers else value * super().__call__()

    def _rates_after(self, group: str, updates: int) -> set[float]:
        self.value = 1.0
        try:
            with self._noting_readers():
                return {float(rate(max(updates, 0))) for rate in self._configured[group]}
        except (jax.errors.UnexpectedTracerError, jax.errors.ConcretizationTypeError):
            return set()  # it depends on the arrays of a trace


def by_run_step(schedule: Schedule) -> Callable[[Any], Any]:
    """For Optax, whose count of updates isn't the run's step if a step makes several, or none."""

    def factor(updates: Any) -> Any:
        done = info.step - 1 if (info := current_step.get()) else updates
        return schedule(done) if isinstance(done, int) else schedule(done, jnp)

    return factor


def times(updates: Any, factor: Any) -> Any:
    return jax.tree.map(lambda update: (update * factor).astype(update.dtype), updates)


def _parts(tree: Any) -> Iterator[tuple[str, Any]]:
    """Yields the Optax states that affect a rate, each named by its entry and its labels."""

    def affects_rate(node: Any) -> bool:
        if isinstance(node, Injected):
            return "learning_rate" in node.hyperparams
        return isinstance(node, optax.ScaleByScheduleState | Plateau)

    for path, node in jax.tree.leaves_with_path(tree, is_leaf=affects_rate):
        if affects_rate(node):
            name = path_name(path).removeprefix("optimizer.")
            yield ".".join(p for p in name.split(".") if not p.startswith("inner_state")), node


def _number(scalar: jax.Array) -> float:
    return float(np.asarray(scalar.addressable_data(0)).real)
