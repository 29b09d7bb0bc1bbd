"""What a job would leave behind in a process that outlives it, such as a notebook's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_stacks: list[ExitStack] = []


def after_job(undo: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Calls `undo` as `undoing` ends. Outside it, the process ends with the job, and needs none."""
    if _stacks:
        _stacks[-1].callback(undo, *args, **kwargs)


@contextmanager
def undoing() -> Iterator[None]:
    with ExitStack() as stack:
        _stacks.append(stack)
        stack.callback(_stacks.pop)
        yield
