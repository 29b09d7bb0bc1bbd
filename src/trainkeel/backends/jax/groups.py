"""`optimizer.groups` on JAX: an optimizer for each group, in one optax.partition."""

from dataclasses import dataclass
from typing import Any

import jax
import optax

from trainkeel.backends.jax.arrays import path_name
from trainkeel.backends.jax.rates import Rates
from trainkeel.config.groups import Groups
from trainkeel.schedules import Schedule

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
