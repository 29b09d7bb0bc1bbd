"""A researcher's own models, tasks and hooks, for test_torch_jobs.py."""

import json
import os
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.distributed.fsdp
from torch import nn

from starter.torch.classify import Classify
from trainkeel.backends.torch import Descent, prepare, sync


class Staged(nn.Module):
    """Thaws its body in the forward pass, at the fourth step."""

    def __init__(self, hidden, dropout):
        super().__init__()
        self.body, self.head = nn.Linear(64, 8).requires_grad_(False), nn.Linear(8, 10)
        self.norm = nn.BatchNorm1d(8)
        nn.init.zeros_(self.body.bias)
        self.head.bias.data = torch.tensor(
            np.random.default_rng().normal(size=10), dtype=torch.float32
        )
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.body.requires_grad_(bool(self.steps >= 3))
        self.steps += 1  # in an evaluation too
        return self.head(self.norm(self.body(x.flatten(1)).tanh()))


class OnPlateau(Classify):
    """Its scheduler is driven by evaluations, on a metric that never improves."""

    def init(self, rng):
        model = prepare(self.setup.model(), self.setup)
        groups = [{"params": model.layers.parameters()}]
        groups += [{"params": model.head.parameters(), "lr": 0.5, "name": "head"}]
        optimizer = torch.optim.SGD(groups, lr=0.125, momentum=0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"model": model, "optimizer": Descent(model, self.setup, optimizer), "lr": plateau}

    def after_evaluation(self, run, metrics):
        run.state["lr"].step(run.step)


class Drift:
    every = 5

    def after_step(self, run):
        sync.local(run.state["model"].head.bias.data)[0] += 1e-6 * run.rank


class Experts(nn.Module):
    def __init__(self, hidden, dropout):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(64, 10) for _ in range(2))

    def forward(self, x):
        return self.experts[int(os.environ["RANK"]) % 2](x.flatten(1))


def large(hidden, dropout, input_shape, num_classes):
    """Its layers are no ModuleList, and are drawn twice."""
    layers = [nn.Linear(a, b) for a, b in pairwise([64, *hidden, num_classes])]
    for layer in layers:
        layer.weight.data.uniform_(-0.05, 0.05)
    return nn.Sequential(nn.Flatten(), *layers)


class Growth:
    """How far each rank's memory rose in each part of the job. Libraries are left out."""

    def __init__(self):
        self.rises, self.before = {}, self.read("VmRSS")

    def on_start(self, run):
        self.note("start")

    def after_step(self, run):
        self.note("step")

    def on_finish(self, run):
        self.note("finish")
        (run.path / f"growth{run.rank}.json").write_text(json.dumps(self.rises))

    def note(self, part):
        self.rises[part], self.before = self.read("VmHWM") - self.before, self.read("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak

    def read(self, key):
        """How much of a library comes in at its first use depends on the system's page cache."""
        maps = Path("/proc/self/smaps").read_text()
        libraries = sum(map(int, re.findall(r"(?s)\.so[.\d]*\n.*?Rss:\s+(\d+)", maps)))
        (total,) = re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())
        return 1024 * (int(total) - libraries)


class Accumulate(Classify):
    """Adds up four steps' gradients by hand, and sums them over ranks only for the update."""

    def init(self, rng):
        model = self.setup.model()
        return {"model": model, "sgd": torch.optim.SGD(model.parameters(), 0.01)}

    def train_step(self, state, batch, rng, step):
        stats = self.loss(state["model"], batch)
        stats["loss"].total.backward()
        if step % 4 == 0:
            for param in state["model"].parameters() if torch.distributed.is_initialized() else ():
                torch.distributed.all_reduce(param.grad)
            state["sgd"].step()
            state["sgd"].zero_grad()
        return state, stats
