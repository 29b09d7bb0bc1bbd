"""For the plain backend: a store that can leave arrays out, and a task with a frozen one."""

import numpy as np

from tests.samples.plain import NpyStore, Softmax


class Store(NpyStore):
    def shards(self, state):
        return {name: (array.nbytes, {"": np.asarray(array)}) for name, array in state.items()}

    def save(self, state, folder, elsewhere=()):
        return super().save({k: v for k, v in state.items() if k not in elsewhere}, folder)

    def restore(self, state, folder, elsewhere=None):
        return {k: np.load((elsewhere or {}).get(k, folder) / f"{k}.npy") for k in state}


class Task(Softmax):
    def init(self, rng):
        return super().init(rng) | {"base": rng.normal(size=20_000)}

    def train_step(self, state, batch, rng):
        batch = batch | {"inputs": batch["inputs"] + state["base"].mean()}
        new, stats = super().train_step(state, batch, rng)
        return state | new, stats


FROZEN = (f"checkpointer.store._target_={__name__}.Store", f"task._target_={__name__}.Task")
