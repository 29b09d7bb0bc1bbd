"""Running an iterator ahead in a thread."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class OnDemand(Iterator[T]):
    """Items that mustn't be read beside the steps, since both may use one random generator."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items

    def __next__(self) -> T:
        return next(self._items)


class Prefetch(Generic[T]):
    """Items are handed over in bulk, so the threads seldom wake each other."""

    def __init__(self, items: Iterable[T], capacity: Callable[[T], int]) -> None:
        """`capacity(item)` says how many items like this one may wait.

        Items that are `OnDemand` are read one at a time, and only while `take` waits for one.
        """
        self.on_demand, self._wanted = isinstance(items, OnDemand), False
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
            if self.on_demand and timeout != 0 and not self._waiting:
                self._wanted = True
                self._changed.notify_all()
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

    def _wait_for_room(self, room: int) -> bool:
        """Returns False once it is closed."""
        with self._changed:
            while not (self._wanted if self.on_demand else len(self._waiting) < room):
                if self._closed:
                    break
                self._changed.wait()
            return not self._closed

    def _fill(self, items: Iterable[T], capacity: Callable[[T], int]) -> None:
        end: BaseException = StopIteration()
        try:
            if not self._wait_for_room(1):
                return
            began = time.monotonic()
            for item in items:
                self.busy_seconds += time.monotonic() - began
                room = 1 if self.on_demand else capacity(item)
                with self._changed:
                    if self._closed:
                        return
                    self._waiting.append(item)
                    self._wanted = False
                    self._changed.notify_all()
                if not self._wait_for_room(room):
                    return
                began = time.monotonic()
        except BaseException as error:
            end = error
        with self._changed:
            self._end = end
            self._changed.notify_all()
