"""Undoing whatever a forward pass writes to a model, so that an evaluation leaves no trace."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from trainkeel.backends.torch import sync


class Layout:
    """Which attributes, parameters and buffers each module has. No values are copied."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = dict.fromkeys(module for root in roots for module in root.modules())
        self._modes = {module: module.training for module in modules}
        # named_buffers() and named_parameters() leave out a slot that holds None.
        slots = [d for module in modules for d in (module._parameters, module._buffers)]
        dicts: list[Any] = [*map(vars, modules), *slots]
        self._dicts = [(d, dict(d.items())) for d in dicts]
        found = {id(t): t for d in slots for t in d.values() if t is not None}
        self.tensors = list(found.values())
        self._trainable = [tensor.requires_grad for tensor in self.tensors]
        self._marks = self._current_marks()

    def values_changed(self) -> bool:
        """As far as torch counts writes. It doesn't count those that go through `.data`."""
        return self._marks != self._current_marks()

    def restore(self) -> None:
        for current, saved in self._dicts:
            for name in set(current.keys()) - saved.keys():
                del current[name]
            for name, value in saved.items():
                if name not in current or current[name] is not value:
                    current[name] = value
        for module, training in self._modes.items():
            if module.training != training:  # a scripted module keeps it elsewhere
                module.training = training
        for tensor, trainable in zip(self.tensors, self._trainable, strict=True):
            if tensor.requires_grad != trainable:
                tensor.requires_grad = trainable

    def _current_marks(self) -> list[int]:
        return [t._version for t in self.tensors if not sync.is_sharded(t)]


class Snapshot(Layout):
    """With the values, on the host: a device may have no room for a second model."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        super().__init__(roots)
        # A forward pass sees only a gathered copy of a sharded parameter.
        whole = [t for t in self.tensors if not sync.is_sharded(t) and t.layout == torch.strided]
        self._values = [(t, t.data, sync.stored(t.data).to("cpu", copy=True)) for t in whole]

    def restore(self) -> None:
        super().restore()
        for tensor, data, values in self._values:
            tensor.data = data
            sync.stored(data).copy_(values)
