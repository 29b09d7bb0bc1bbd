import os
import time

import jax
import jax.numpy as jnp

from starter.jax.classify import Classify
from tests.samples.memory import ROW_BYTES, limit_memory
from trainkeel.stats import Histogram, Max


class Observed(Classify):
    """Reports the share of the state that this rank holds, and logs a sharded array."""

    def __init__(self, setup, sharded_summary=False):
        super().__init__(setup)
        self.sharded_summary = sharded_summary

    def train_step(self, state, batch, rng):
        state, stats = super().train_step(state, batch, rng)
        return state, stats | (
            {"rows": Histogram(batch["mask"].cumsum())} if self.sharded_summary else {}
        )

    def host_stats(self):
        arrays = [a for a in jax.live_arrays() if a.ndim == 2 and not a.is_fully_addressable]
        held = sum(a.addressable_data(0).nbytes for a in arrays)
        return {"held": Max(held / max(1, sum(a.nbytes for a in arrays)))}


class SlowToCompile(Classify):
    def loss(self, model, batch):
        time.sleep(5 * int(os.environ["RANK"]))
        return super().loss(model, batch)


class Greedy(Classify):
    """Needs 512 MB a row."""

    def __init__(self, setup):
        super().__init__(setup)
        limit_memory()

    def loss(self, model, batch):
        stats = super().loss(model, batch)
        rows, labels = jnp.arange(len(batch["mask"])), batch["label"]
        marks = jnp.zeros((len(rows), ROW_BYTES // 4)).at[rows, labels].add(1)  # XLA can't elide it
        stats["loss"].total += marks[rows, labels + 1].sum()
        return stats


class Shifty(Classify):
    """Its state takes a form that a resume couldn't restore."""

    def init(self, rng):
        return super().init(rng) | {"mean": 0}

    def train_step(self, state, batch, rng):
        return super().train_step(state | {"mean": state["mean"] + 0.5}, batch, rng)
