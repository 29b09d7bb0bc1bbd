"""What the loop needs from a framework. Each backend has one subclass."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from trainkeel.base import wire
from trainkeel.base.errors import UsageError
from trainkeel.base.probe import Probe
from trainkeel.cluster.merging import Stacked
from trainkeel.cluster.peers import Peers
from trainkeel.config.groups import Groups
from trainkeel.config.schema import Config
from trainkeel.data.source import Batch
from trainkeel.schedules import Schedule
from trainkeel.stats import Stats
from trainkeel.task import LrScale, State, Task

# From a step on, it makes one step for each line of an array, which indexes the data on the device.
TrainSteps = Callable[[State, np.ndarray, int], tuple[State, Stats | Stacked]]


LAST_STAGE = 2**31


class Checksum(NamedTuple):
    """Of a value that a step has computed."""

    stage: int  # a value depends only on those of earlier stages
    device: str | None  # None if any of the job's devices may have had a part in it
    name: str
    value: Any


class EvalStep(Protocol):
    def __call__(self, batch: Batch, index: Any = None, step: int = 0, position: Any = ()) -> Stats:
        """Takes a host batch. Its random numbers follow from the seed, `step` and `position`."""


class DeviceMonitor:
    """Measures the device. This one stands for a backend that can't."""

    def profile(self, folder: Path) -> AbstractContextManager[Any]:
        return nullcontext()

    def peak_memory(self) -> int | None:
        """Returns the peak in bytes, or None on a CPU."""
        return None


class StateArrays(ABC):
    """Reads and replaces the arrays of a state, whichever task made it."""

    safetensors_tag: str

    @abstractmethod
    def parameters(self, state: State) -> dict[str, Any]:
        """Returns the model's arrays by name, still on their devices."""

    @abstractmethod
    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the same arrays, whole and on the host, one at a time. All ranks must iterate."""

    def weight_aliases(self, state: State) -> dict[str, list[str]]:
        """Returns other names that a file may use, such as a tied weight's second name."""
        return {}

    @abstractmethod
    def load_weights(self, state: State, weights: Mapping[str, Any]) -> State:
        """Replaces some or all of the model's arrays, by NumPy's or the framework's."""

    def using_weights(
        self, state: State, weights: Mapping[str, Any]
    ) -> AbstractContextManager[State]:
        """Gives a state whose model has these arrays. Afterwards, `state` is as it was."""
        return nullcontext(self.load_weights(state, weights))

    @abstractmethod
    def non_finite(self, state: State) -> list[str]:
        """Waits for the device, and names this rank's arrays that hold NaN or infinity."""

    def replica_checksums(self, state: State) -> dict[str, Any]:
        """Returns a checksum of each array of which all ranks should hold the same copy."""
        return {}

    def pack_array(self, array: Any, parameter: Any) -> dict[str, Any]:
        """Describes an array as plain data. Unless that has "values", the store saves it.

        `parameter` is the model's array of the same name, or None.
        """
        raise NotImplementedError

    def unpack_array(self, packed: dict[str, Any], parameter: Any) -> Any:
        """Returns an array as described, which is blank if there are no "values"."""
        raise NotImplementedError


class Runtime(ABC):
    """Makes a task's steps on one framework. Its constructor joins the other ranks."""

    peers: Peers
    arrays: StateArrays
    lr_scale: LrScale
    # It has a state_dict of the gradients that a task has added up, and not yet applied.
    pending_gradients: Any = None
    monitor: DeviceMonitor = DeviceMonitor()
    devices: int  # that this rank drives
    device_kind: str
    device_name = "cpu"  # of this rank's first device
    slices: int | None = None  # train.slices, if the backend honours it
    compiles: bool
    global_batches = False  # whether all ranks' rows form one array, and each shape is compiled
    logs_latest_step = False  # whether a row has one step's stats, and not the window's
    # Whether the latest step is known to have drawn nothing, and to have used no batch statistics.
    had_independent_rows = False
    seconds_waiting_for_ranks = 0.0  # inside steps; the rest of a step is the rank's own work
    # A backend with a loop of its own puts it here, under "train" or "eval". It gets the Session.
    jobs: Mapping[str, Callable[[Any], str]] = {}

    @property
    def parts(self) -> int:
        """The number of equal parts into which this rank's rows are divided."""
        return self.slices // self.peers.size if self.slices else self.devices

    @property
    def rng_rank(self) -> int:
        """The rank that random numbers follow from. A slice's follow from its own number."""
        return 0 if self.slices else self.peers.data.rank

    def begin(self, settings: Config) -> None:
        """Forgets any task so far. Going back in time builds several, each under its own config."""
        self.lr_scale = LrScale()

    def check_batch(self, batch: Batch) -> None:  # noqa: B027
        """Refuses fields that the framework would narrow."""

    def optimizer(self, groups: Groups, schedule: Schedule) -> Callable[..., Any]:
        """Returns `setup.optimizer`, which applies `optimizer.groups`."""
        return groups.rest.make

    @abstractmethod
    def init(self, task: Task, model_only: bool = False) -> State:
        """Returns the initial state. The methods below then use this task."""

    @abstractmethod
    def train_step(
        self, state: State, batch: Batch, step: int, index: Any = None
    ) -> tuple[State, Stats]:
        """Places the batch and makes the step's key. May return before the device is done."""

    def cache_dataset(
        self, state: State, arrays: Batch, mask: np.ndarray
    ) -> tuple[TrainSteps, bool]:
        """Puts the train set on the device. Also returns whether a call may make several steps."""
        raise UsageError("This backend has no train.data_on_device. Set it to false.")

    def to_device(self, batch: Batch) -> Batch:
        """Returns a host batch as a step would get it."""
        return batch

    def module(self, state: State) -> Any:
        """Returns the framework's own module with the state's weights, in evaluation mode."""
        return state["model"]

    def flush(self, state: State) -> State:
        """Runs any steps that were held back. Until then, don't read the state or their stats."""
        return state

    def probing(self, state: State, probe: Probe) -> AbstractContextManager[None]:
        """Meanwhile, a step also fills in `probe`. Its result is the same."""
        return nullcontext()

    def snapshot(self, state: State) -> Callable[[State], State]:
        """Returns a function that takes a step back, once. It gets the state after that step."""
        kept = copy.deepcopy(state)
        return lambda _: kept

    def gradient_checksums(self, state: State) -> AbstractContextManager[list[Checksum]]:
        """Fills a list with those of a step's gradients, from before the devices add them up."""
        return nullcontext([])

    def state_checksums(self, state: State) -> list[Checksum]:
        return [Checksum(LAST_STAGE, self.device_name, "state", wire.digest(state))]

    def learning_rates(self, state: State) -> dict[str, float] | None:
        """Returns the latest step's rates, keyed "lr" or "lr/NAME", or None for the config's."""
        return None

    @abstractmethod
    def evaluating(self, state: State) -> AbstractContextManager[EvalStep]:
        """Gives the eval step, for host batches. Training afterwards is unaffected."""

    @abstractmethod
    def close(self) -> None: ...

    def scale_lr(self, state: State, factor: float) -> State:
        """Steps from now on read `factor` from `lr_scale`."""
        self.lr_scale.value = factor
        return state

    def reseed(self, *labels: object) -> None:  # noqa: B027
        """Makes the framework's global generator, if it has one, follow the seed and `labels`."""

    def expose_state(self, state: State) -> Callable[[State], State]:
        """Returns a function that takes the state back from a hook, ready for the next step."""
        return lambda edited: edited
