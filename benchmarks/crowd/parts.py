"""A job with no framework, in which each rank has its own stream, shard and hook state."""

import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.cluster import Peers
from trainkeel.engine.runtime import Runtime, StateArrays
from trainkeel.stats import Loss
from trainkeel.task import LrScale

OWN_BYTES = 200  # of a stream's position, and of a hook's state
here = threading.local()  # `rank`, in a rank's main thread


class OneCount(StateArrays):
    safetensors_tag = "np"

    def non_finite(self, state: Any) -> list[str]:
        return []

    def parameters(self, state: Any) -> Any:
        return {"count": state["model"]}

    def weights(self, state: Any) -> Any:
        return iter(self.parameters(state).items())

    def load_weights(self, state: Any, weights: Any) -> Any:
        raise NotImplementedError


class NoFramework(Runtime):
    devices, device_kind, compiles, arrays = 1, "cpu", False, OneCount()
    lr_scale = LrScale()

    def __init__(self, peers: Peers, before_step: Callable[[int], None] = lambda _: None) -> None:
        self.peers, self._before_step = peers, before_step

    def init(self, task: Any, model_only: bool = False) -> Any:
        self._task = task
        return task.init(None)

    def train_step(self, state: Any, batch: Any, step: int, index: Any = None) -> Any:
        self._before_step(step)
        return self._task.train_step(state, batch, None)

    def close(self) -> None:
        pass

    def evaluating(self, state: Any) -> Any:
        raise NotImplementedError


class Counting:
    def __init__(self, setup: Any) -> None:
        pass

    def init(self, rng: None) -> Any:
        return {"model": np.zeros(1)}

    def train_step(self, state: Any, batch: Any, rng: None) -> Any:
        return {"model": state["model"] + 1}, {"loss": Loss.of(batch["inputs"], batch["mask"])}


class OwnState:
    """It fails the job if it is given another rank's state."""

    def __init__(self) -> None:
        self.own, self.given = f"{here.rank}".encode().ljust(OWN_BYTES), 0

    def on_start(self, run: Any) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"own": self.own, "given": self.given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["own"] != self.own:
            raise ValueError(f"rank {int(self.own)} got the state of rank {int(state['own'])}")
        self.given = state["given"]


class OwnStream(OwnState):
    per_rank = True
    uses_rng = False  # ranks that are threads share the global generators

    def __iter__(self) -> Iterator[Any]:
        while True:
            self.given += 1
            yield {"inputs": np.float32(self.given + int(self.own))}


class OwnFile:
    def __init__(self) -> None:
        self._name = f"{here.rank}.npy"

    def save(self, state: Any, folder: Path) -> Callable[[], list[Path]]:
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / self._name, state["model"])
        return lambda: [folder / self._name]

    def restore(self, state: Any, folder: Path) -> Any:
        return {"model": np.load(folder / self._name)}
