"""A logger in its own thread: if it raises or stalls, that costs a warning and bounded memory."""

import logging
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from trainkeel.base.errors import describe
from trainkeel.base.undo import after_job
from trainkeel.loggers import Logger, RunInfo

log = logging.getLogger(__name__)

MOST_BYTES_WAITING = 64 * 2**20
BYTES_PER_VALUE = 256  # roughly what a key and a number take in a dict
CLOSE_SECONDS_ON_FAILURE = 2.0


class Isolated(Logger):
    def __init__(self, logger: Logger, close_timeout: float) -> None:
        self._logger, self._close_timeout = logger, close_timeout
        self._name = type(logger).__name__
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        self._bytes_in = self._bytes_out = self._dropped = 0  # each is written by one thread only
        self._thread = threading.Thread(target=self._serve, name="logger", daemon=True)
        self._thread.start()
        after_job(self._calls.put, None)

    def start(self, run: RunInfo) -> None:
        self._calls.put((partial(self._logger.start, run), 0))

    def write(self, step: int, values: dict[str, Any]) -> None:
        if self._bytes_in - self._bytes_out > MOST_BYTES_WAITING:
            if not self._dropped:
                log.warning(f"{self._name} can't keep up, and misses rows from step {step}.")
            self._dropped += 1
            return
        size = sum(BYTES_PER_VALUE + _size(getattr(v, "value", None)) for v in values.values())
        self._bytes_in += size
        self._calls.put((partial(self._logger.write, step, values), size))

    def close(self, status: str) -> None:
        self._calls.put((partial(self._logger.close, status), 0))
        self._calls.put(None)
        seconds = CLOSE_SECONDS_ON_FAILURE if status == "failed" else self._close_timeout
        if status == "finished":  # a stopped job's next attempt catches up
            seconds += getattr(self._logger, "seconds_to_finish", 0.0)
        self._thread.join(seconds)
        if self._thread.is_alive():
            log.warning(f"{self._name} is stalled, and was left behind. metrics.jsonl is whole.")
        elif self._dropped:
            log.warning(f"{self._name} missed {self._dropped} rows. metrics.jsonl is whole.")

    def _serve(self) -> None:
        failures = 0
        while entry := self._calls.get():
            call, size = entry
            try:
                call()
            except Exception as error:
                failures += 1
                if failures.bit_count() == 1:  # the 1st, 2nd, 4th and so on
                    log.warning(f"{self._name} failed, and training goes on: {describe(error)}")
                    log.debug("Its traceback:", exc_info=True)
            self._bytes_out += size


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str) else getattr(value, "nbytes", 0)
