"""A backend with no framework, for protocol tests that would otherwise mostly wait for imports."""

import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import numpy as np

from trainkeel.cluster import Peers
from trainkeel.engine.runtime import Runtime, StateArrays
from trainkeel.stats import Accuracy, Loss, Mean
from trainkeel.task import StepInfo, call_with_info, in_step


class FolderStore:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def set(self, key, value, confirm=False):
        draft = self.folder / f"{quote(key, safe='')}.{os.getpid()}.{time.monotonic_ns()}"
        draft.write_bytes(value)
        draft.replace(self.folder / quote(key, safe=""))

    def get(self, key, timeout=0.0):
        began = time.monotonic()
        while True:
            with suppress(FileNotFoundError):
                return (self.folder / quote(key, safe="")).read_bytes()
            if (waited := time.monotonic() - began) >= timeout:
                return None
            time.sleep(0.001 + min(waited / 10, 0.05))

    def get_all(self, folder, count):
        return [self.get(f"{folder}/{number}") for number in range(count)]

    def delete(self, key):
        (self.folder / quote(key, safe="")).unlink(missing_ok=True)


class PlainArrays(StateArrays):
    safetensors_tag = "np"

    def non_finite(self, state):
        return [name for name, array in state.items() if not np.isfinite(array).all()]

    def parameters(self, state):
        return {"kernel": state["model"]}

    def weights(self, state):
        yield from self.parameters(state).items()

    def load_weights(self, state, weights):
        return state | {"model": weights["kernel"]}


class PlainRuntime(Runtime):
    devices, device_kind, compiles, arrays = 1, "cpu", False, PlainArrays()

    def __init__(self, settings, placement):
        name = f"{os.getppid()}-{placement.port}"
        folder = Path(os.environ["TRAINKEEL_CACHE"], "stores", name)
        store = FolderStore(folder) if placement.size > 1 else None
        self.peers, self.seed = Peers(placement.rank, placement.size, store), settings.seed
        self.begin(settings)

    def init(self, task, model_only=False):
        self.task, task.all_reduce = task, self.all_reduce
        self.collectives = self.peers.fork()
        state = task.init(np.random.default_rng(self.seed))
        return {"model": state["model"]} if model_only else state

    def all_reduce(self, value):
        began = time.monotonic()
        total = self.collectives.fold("all-reduce", value, lambda a, b: [*map(np.add, a, b)])
        self.seconds_waiting_for_ranks += time.monotonic() - began
        return total

    def train_step(self, state, batch, step, index=None):
        rng = np.random.default_rng([self.seed, step, self.peers.data.rank])
        with in_step(StepInfo(rng, step, index)):
            return call_with_info(self.task.train_step, state, batch, rng)

    @contextmanager
    def evaluating(self, state):
        yield lambda batch, *_: self.task.eval_step(state["model"], batch)

    def close(self):
        pass


class NpyStore:
    def save(self, state, folder):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        own = {folder / f"{name}.npy": state[name].copy() for name in sorted(state)[rank::size]}

        def write():
            folder.mkdir(parents=True, exist_ok=True)
            for path, array in own.items():
                np.save(path, array)
            return list(own)

        return write

    def restore(self, state, folder):
        return {name: np.load(folder / f"{name}.npy") for name in state}


def unused(**arguments):
    pass


def learning_rate(lr, weight_decay, b1, b2, eps):
    return lr


class Softmax:
    """Linear, with momentum and noise, so that an inexact resume shows."""

    def __init__(self, setup, pause=0.0, pause_rank=None, nan_loss_at=None, nan_state_at=None):
        self.setup, self.lr = setup, 30 * setup.optimizer()
        self.pause = pause if pause_rank in (None, int(os.environ["RANK"])) else 0
        self.nan_loss_at, self.nan_state_at = nan_loss_at, nan_state_at

    def init(self, rng):
        kernel = rng.normal(
            size=(np.prod(self.setup.data.input_shape), self.setup.data.num_classes)
        )
        return {"model": kernel / 10, "momentum": 0 * kernel, "count": np.zeros(())}

    def train_step(self, state, batch, rng):
        time.sleep(self.pause)
        x, mask, count = (
            batch["inputs"].reshape(len(batch["mask"]), -1),
            batch["mask"],
            state["count"] + 1,
        )
        x = x + rng.normal(size=x.shape) / 100
        p, losses = self.forward(state["model"], x, batch["label"])
        p[np.arange(len(p)), batch["label"]] -= 1
        gradient, weight = self.all_reduce([x.T @ (p * mask[:, None]), mask.sum()])
        momentum = 0.9 * state["momentum"] + gradient / weight
        model = state["model"] - self.lr * self.setup.schedule(count - 1) * momentum
        momentum = momentum * (np.nan if count == self.nan_state_at else 1)
        losses = losses * (np.nan if count == self.nan_loss_at else 1)
        state = {"model": model, "momentum": momentum, "count": np.asarray(count)}
        return state, {"loss": Loss.of(losses, mask)}

    def eval_step(self, model, batch):
        mask = batch["mask"]
        p, losses = self.forward(model, batch["inputs"].reshape(len(mask), -1), batch["label"])
        return {
            "loss": Loss.of(losses, mask),
            "accuracy": Accuracy.of(p.argmax(1) == batch["label"], mask),
            "confidence": Mean.of(p.max(1), mask),
        }

    def forward(self, kernel, x, labels):
        logits = x @ kernel
        p = np.exp(logits - logits.max(1, keepdims=True))
        p /= p.sum(1, keepdims=True)
        return p, -np.log(p[np.arange(len(p)), labels])
