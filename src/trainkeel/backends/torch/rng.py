"""The `rng` that a task is given on an accelerator."""

from collections.abc import Callable
from typing import Any

import torch


class AnyDeviceGenerator:
    """As `generator=`, it stands for the default generator of whichever device a tensor is on.

    A torch.Generator serves one device, but a task may draw on the GPU or on the host. Both default
    generators are seeded for each step. In all else, this is the generator that it is given.
    """

    def __init__(self, own: torch.Generator) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __reduce__(self) -> Any:
        """A copy is a real generator, with a state of its own."""
        return self._own.__reduce__()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def default(value: Any) -> Any:
            return None if isinstance(value, cls) else value

        return function(*map(default, args), **{k: default(v) for k, v in (kwargs or {}).items()})
