"""Running an iterator ahead in a thread."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Foreground(Iterator[T]):
    """Items that mustn't be read beside the steps, since both use the global random generators."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items

    def __next__(self) -> T:
        return next(self._items)


class Prefetch(Generic[T]):
    """Items are handed over in bulk, so the threads seldom wake each other."""

    def __init__(self, items: Iterable[T], capacity: Callable[[T], int]) -> None:
        """`capacity(item)` says how many items like this one may wait."""
        self.busy_seconds = 0.0
        self._waiting: list[T] = []
        self._end: BaseException | None = None
        self._closed = False
        self._changed = threading.Condition()
        args = (items, capacity)
        threading.Thread(target=self._fill, args=args, name="prefetch", daemon=True).start()

    def take(self, timeout: float | None = None) -> list[T]:
        """All that wait, or none by the timeout. After the last: StopIteration, or the error."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._end, timeout)
            if self._end and not self._waiting:
                raise self._end
            taken, self._waiting = self._waiting, []
            self._changed.notify_all()
            return taken

    def close(self) -> None:
        with self._changed:
            self._closed, self._waiting, self._end = True, [], StopIteration()
            self._changed.notify_all()

    def _fill(self, items: Iterable[T], capacity: Callable[[T], int]) -> None:
        end: BaseException = StopIteration()
        try:
            began = time.monotonic()
            for item in items:
                self.busy_seconds += time.monotonic() - began
                room = capacity(item)
                with self._changed:
                    if self._closed:
                        return
                    self._waiting.append(item)
                    self._changed.notify_all()
                    while len(self._waiting) >= room:
                        self._changed.wait()
                began = time.monotonic()
        except BaseException as error:
            end = error
        with self._changed:
            self._end = end
            self._changed.notify_all()
