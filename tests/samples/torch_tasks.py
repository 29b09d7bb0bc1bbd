import os
import time

import torch
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from starter.torch.classify import Classify
from tests.samples.memory import ROW_BYTES, limit_memory
from trainkeel.stats import Histogram, Max


class Observed(Classify):
    """Reports the share of the state that this rank holds, and logs a sharded array."""

    def __init__(self, setup, sharded_summary=False):
        super().__init__(setup)
        self.mesh = sharded_summary and init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))

    def train_step(self, state, batch, rng):
        self.state, stats = super().train_step(state, batch, rng)
        if self.mesh:
            rows = batch["mask"].cumsum(0) + int(os.environ["RANK"]) * len(batch["mask"])
            stats["rows"] = Histogram(DTensor.from_local(rows, self.mesh, [Shard(0)]))
        return self.state, stats

    def host_stats(self):
        moments = [t for s in self.state["optimizer"].optimizer.state.values() for t in s.values()]
        tensors = [*self.state["model"].parameters(), *moments]
        held = sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors)
        return {"held": Max(held / sum(t.numel() for t in tensors))}


class SlowToCompile(Classify):
    first = True

    def loss(self, model, batch):
        time.sleep(5 * int(os.environ["RANK"]) * self.first)
        self.first = False
        return super().loss(model, batch)


class Greedy(Classify):
    """Needs 512 MB a row. Only the last rank has a limit, so the others wait for it."""

    def __init__(self, setup):
        super().__init__(setup)
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            limit_memory()

    def loss(self, model, batch):
        torch.empty(len(batch["mask"]), ROW_BYTES, dtype=torch.uint8)
        return super().loss(model, batch)


class Shifty(Classify):
    """Its state takes a form that a resume couldn't restore."""

    def train_step(self, state, batch, rng):
        return super().train_step(state | {"mean": state.get("mean", 0) + 0.5}, batch, rng)
