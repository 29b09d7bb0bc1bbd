"""What the loop needs from a framework. Each backend has one subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.cluster.peers import Peers
from trainkeel.data.source import Batch
from trainkeel.stats import Stats
from trainkeel.task import State, Task


class Runtime(ABC):
    """Its constructor joins the other ranks."""

    peers: Peers
    devices: int  # that this rank drives
    device_kind: str
    compiles: bool
    safetensors_tag: str
    seconds_waiting_for_ranks = 0.0  # inside steps; the rest of a step is the rank's own work
    # A backend with a loop of its own puts it here, under "train" or "eval". It gets the Session.
    jobs: Mapping[str, Callable[[Any], str]] = {}

    @abstractmethod
    def init(self, task: Task, model_only: bool = False) -> State:
        """The first state. The calls below then use this task."""

    @abstractmethod
    def train_step(self, state: State, batch: Batch, step: int) -> tuple[State, Stats]:
        """Places the batch and makes the step's key. May return before the device is done."""

    def settle(self, state: State) -> State:
        """Runs any steps that were held back. Until then, don't read the state or their stats."""
        return state

    @abstractmethod
    def evaluating(self, state: State) -> AbstractContextManager[Callable[[Batch], Stats]]:
        """Gives the eval step, for host batches. Training afterwards is unaffected."""

    @abstractmethod
    def non_finite(self, state: State) -> list[str]:
        """Waits for the device, and names this rank's arrays that hold NaN or infinity."""

    @abstractmethod
    def parameters(self, state: State) -> dict[str, Any]:
        """The model's arrays by name, where they lie."""

    @abstractmethod
    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        """The same arrays, whole and on the host, one at a time. All ranks must iterate."""

    @abstractmethod
    def load_weights(self, state: State, weights: Mapping[str, np.ndarray]) -> State:
        """Replaces some or all of the model's arrays."""

    @abstractmethod
    def profiling(self, folder: Path) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def peak_device_memory(self) -> int | None:
        """In bytes. None on a CPU."""

    @abstractmethod
    def close(self) -> None: ...
