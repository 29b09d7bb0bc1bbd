"""The `optimizer` group's targets, and `optimizer.groups` as one optax.partition."""

from dataclasses import dataclass
from typing import Any

import jax
import optax

from trainkeel.backends.jax.arrays import path_name
from trainkeel.backends.jax.rates import Rates
from trainkeel.config.groups import Groups
from trainkeel.schedules import Schedule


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


_REST = "(rest)"  # the label of the parameters that no group takes


@dataclass
class Grouped:
    """`setup.optimizer`, where the config has groups."""

    groups: Groups
    rates: Rates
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
