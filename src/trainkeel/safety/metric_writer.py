"""Fetching metrics from devices, and writing them to metrics.jsonl and the loggers."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.base.arrays import is_array, to_numpy, widen
from trainkeel.base.secrecy import scrub
from trainkeel.cluster.merging import fetch
from trainkeel.cluster.peers import Peers
from trainkeel.loggers import Logger, RunInfo
from trainkeel.loggers.isolated import Isolated
from trainkeel.run.metrics_file import MetricsFile
from trainkeel.stats import Histogram, Summary, Text

log = logging.getLogger(__name__)


class PlainMetricWriter:
    """Rank 0 fetches each value and calls the loggers itself."""

    def __init__(
        self, peers: Peers, loggers: Sequence[Logger] = (), path: Path | str | None = None
    ) -> None:
        """Rank 0 appends scalars to the JSON Lines file `path`, and gives `loggers` everything."""
        self.peers = peers
        self.loggers = list(loggers) if peers.rank == 0 else []
        self.file = MetricsFile(Path(path)) if path and peers.rank == 0 else None
        self.held: list[tuple[int, dict[str, Any]]] | None = None  # a list keeps rows for `release`

    def start(self, run: RunInfo) -> None:
        for logger in self.loggers:
            logger.start(run)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Every rank calls this. Values are numbers, arrays, text, or Image, Histogram or Text."""
        fetched = self._fetch_all(values)
        if self.held is None:
            self._emit(step, fetched)
        else:
            self.held.append((step, copy.deepcopy(fetched)))

    def release(self) -> None:
        """Writes the rows that were held, and holds no more."""
        held, self.held = self.held or [], None
        for step, fetched in held:
            self._emit(step, fetched)

    def _emit(self, step: int, fetched: dict[str, Any]) -> None:
        if self.peers.rank > 0:
            return
        record = {key: _for_loggers(value) for key, value in fetched.items()}
        scalars = {key: value for key, value in record.items() if not isinstance(value, Summary)}
        if self.file and scalars:
            self.file.append(step, scalars)
        for logger in self.loggers:
            logger.write(step, {key: value for key, value in record.items() if value is not None})

    def write_overview(self, step: int, parameters: Mapping[str, Any]) -> int:
        """Logs a table of names and shapes, reading no values. Returns the parameter count."""
        count = sum(math.prod(array.shape) for array in parameters.values())
        lines = [f"{name}  {tuple(a.shape)}  {a.dtype}" for name, a in parameters.items()]
        self.write(step, {"parameters": Text("\n".join([*lines, f"total  {count:,}"]))})
        return count

    def close(self, status: str = "finished") -> None:
        for logger in self.loggers:
            logger.close(status)

    def _fetch_all(self, values: Mapping[str, Any]) -> dict[str, Any]:
        fetched = {}
        for key, value in values.items():
            inner = value.value if isinstance(value, Summary) else value
            if is_array(inner):
                inner = self._fetch(key, inner)
            fetched[key] = replace(value, value=inner) if isinstance(value, Summary) else inner
        return fetched

    def _fetch(self, key: str, array: Any) -> np.ndarray | None:
        if self.peers.rank > 0:
            return None
        return to_numpy(array.full_tensor() if hasattr(array, "full_tensor") else array)


class SafeMetricWriter(PlainMetricWriter):
    """Gathers shards on the host, and runs each logger in a thread so it can't stall training."""

    def __init__(
        self,
        peers: Peers,
        loggers: Sequence[Logger] = (),
        path: Path | str | None = None,
        close_timeout: float = 30.0,
    ) -> None:
        super().__init__(peers, loggers, path)
        self.loggers = [Isolated(logger, close_timeout) for logger in self.loggers]

    def _fetch(self, key: str, array: Any) -> np.ndarray:
        # It is copied because a logger reads it later, while training may change it in place.
        return np.array(fetch(array, self.peers, key, share=False))


def _for_loggers(value: Any) -> Any:
    if isinstance(value, str | Text):
        return Text(scrub(str(getattr(value, "value", value))))
    if value is None or isinstance(value, Summary):
        return value
    array = np.asarray(value)
    return widen(array).item() if array.ndim == 0 else Histogram(array)
