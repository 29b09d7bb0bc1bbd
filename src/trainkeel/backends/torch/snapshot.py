"""Putting modules back as they were, after an evaluation has changed their mode or their state."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainkeel.backends.torch import sync

_CONTAINERS = list, set, dict, OrderedDict, defaultdict


def set_modes(root: nn.Module, modes: Mapping[nn.Module, bool]) -> None:
    """Calls `train` and `eval`, since they may do more than set the flag, such as swap kernels.

    Each call also reaches a module's children, so parents come first.
    """
    for _, module in root.named_modules(remove_duplicate=False):
        if module.training != (training := modes.get(module, module.training)):
            module.train() if training else module.eval()
            module.training = training  # even if its own method has refused


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Afterwards each layer is in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        set_modes(model, modes)


class Layout:
    """Each module's mode, attributes, hooks, parameters and buffers. No values are copied."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self._roots = list(roots)
        modules = dict.fromkeys(module for root in self._roots for module in root.modules())
        self._modes = {module: module.training for module in modules}
        own = [value for module in modules for value in vars(module).values()]
        # transformers keeps some kernels in modules that are in a plain dict, and so no children.
        held = [v for d in own if type(d) is dict for v in d.values() if isinstance(v, nn.Module)]
        # named_buffers() and named_parameters() leave out a slot that holds None.
        slots = [d for module in modules for d in (module._parameters, module._buffers)]
        dicts: list[Any] = [*map(vars, {*modules, *held}), *slots]
        self._dicts = [(d, dict(d.items())) for d in dicts]
        found = {id(t): t for d in slots for t in d.values() if t is not None}
        self.tensors = list(found.values())
        own += [h for t in self.tensors for h in (t._backward_hooks, t._post_accumulate_grad_hooks)]
        self._containers = [(value, value.copy()) for value in own if type(value) in _CONTAINERS]
        self._trainable = [tensor.requires_grad for tensor in self.tensors]
        self._versions = self._current_versions()

    def values_changed(self) -> bool:
        """Goes by torch's count of writes, which misses those that go through `.data`."""
        return self._versions != self._current_versions()

    def restore(self) -> None:
        if any(module.training != training for module, training in self._modes.items()):
            for root in self._roots:  # first, as `train` expects what `eval` has left
                set_modes(root, self._modes)
        for current, saved in self._dicts:
            for name in set(current.keys()) - saved.keys():
                del current[name]
            for name, value in saved.items():
                if name not in current or current[name] is not value:
                    current[name] = value
        for container, contents in self._containers:  # such as a cache that was filled in place
            container.clear()
            (container.extend if type(container) is list else container.update)(contents)
        for tensor, trainable in zip(self.tensors, self._trainable, strict=True):
            if tensor.requires_grad != trainable:
                tensor.requires_grad = trainable

    def _current_versions(self) -> list[int]:
        return [t._version for t in self.tensors if not sync.is_sharded(t)]


class Snapshot(Layout):
    """Also holds the values, on the host, since a device may have no room for a second model."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        super().__init__(roots)
        # A forward pass sees only a gathered copy of a sharded parameter.
        whole = [t for t in self.tensors if not sync.is_sharded(t) and t.layout == torch.strided]
        self._values = [(t, t.data, sync.unexpanded(t.data).to("cpu", copy=True)) for t in whole]

    def restore(self) -> None:
        super().restore()
        for tensor, data, values in self._values:
            tensor.data = data
            sync.unexpanded(data).copy_(values)
