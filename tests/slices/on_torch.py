"""Models and tasks for tests of train.slices and train.verify_every, as a user might write them."""

import os
import random

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from trainkeel.backends.torch import Descent, LossTask
from trainkeel.stats import Accuracy, Loss, Mean


class Normalised(nn.Sequential):
    def __init__(self, input_shape, num_classes, hidden, dropout):
        super().__init__(
            *(nn.Linear(input_shape[0], hidden[0]), nn.BatchNorm1d(hidden[0]), nn.GELU()),
            *(nn.Dropout(dropout), nn.Linear(hidden[0], num_classes)),
        )


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.own, self.other = nn.Linear(width, width), nn.Linear(width, width)
        self.dropout, self.unused = nn.Dropout(dropout), nn.Linear(width, 3)

    def forward(self, x, memory):
        return x + self.dropout(self.own(x).tanh() * self.other(memory) * memory)


class Skips(nn.Module):
    """Every block reads one tensor twice, and one parameter is a scalar."""

    def __init__(self, input_shape, num_classes, hidden, dropout):
        super().__init__()
        self.first = nn.Linear(input_shape[0], hidden[0])
        self.blocks = nn.ModuleList(Block(hidden[0], dropout) for _ in range(3))
        self.head, self.scale = nn.Linear(hidden[0], num_classes), nn.Parameter(torch.ones(()))

    def forward(self, x):
        x = memory = self.first(x)
        for block in self.blocks:
            x = block(x, memory)
        return self.head(x) * self.scale


class Weighted(LossTask):
    def __init__(self, setup, noise=0.1):
        super().__init__(setup)
        self.noise = noise

    def loss(self, model, batch, rng, index):
        noise = torch.randn(batch["inputs"].shape, generator=rng) * (1 + index[:, None] % 3)
        logits = model(batch["inputs"] + self.noise * random.random() * noise).float()
        labels, weights = batch["label"].long(), batch["mask"] * batch["weights"]
        return {
            "loss": Loss.of(cross_entropy(logits, labels, reduction="none"), weights),
            "accuracy": Accuracy.of(logits.argmax(-1) == labels, weights),
        }


class Mistaken(Weighted):
    """Each mistake would make the result depend on the number of ranks."""

    def __init__(self, setup, mistake):
        super().__init__(setup)
        self.mistake, self.calls, self.coupled_rows = mistake, 0, mistake == "coupled"

    def init(self, rng):
        state = super().init(rng)
        state["model"].register_buffer("seen", torch.zeros(()))
        return state

    def loss(self, model, batch, rng, index, step):
        self.calls += self.mistake == "counter"
        if self.mistake == "first batch" and step > 4 and not hasattr(self, "scale"):
            self.scale = batch["inputs"].std()
        if step == 1 and self.mistake != "counter":  # a cache is no mistake
            self.table = torch.arange(3)
        self.logits = model(batch["inputs"])
        model.seen.data += self.mistake == "buffer"
        return super().loss(model, batch, rng, index)

    def train_step(self, state, batch, rng):
        if self.mistake == "reads":
            batch = batch | {"inputs": batch["inputs"].flip(0)}
        state, stats = super().train_step(state, batch, rng)
        if self.mistake == "activation":
            self.centre = self.logits.detach().mean(0)
        return state, stats | ({"own": Mean(0.1, 1)} if self.mistake == "stat" else {})


class Counting(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["momentum"] = 0.9 * (self.count % 5 > 0)
        super().step()


class OwnState(Weighted):
    """Its state has a parameter and a tensor beside the model, and a step adds a group."""

    def init(self, rng):
        model, scale = self.setup.model(), nn.Parameter(torch.ones(()))
        optimizer = Counting(list(model.parameters()), 0.1, momentum=0.9)
        optimizer.count = 0
        descent = Descent(model, self.setup, optimizer)
        return {"model": model, "optimizer": descent, "scale": scale, "sum": torch.zeros(())}

    def train_step(self, state, batch, rng, step):
        def loss(rows):
            index = torch.zeros(len(rows["mask"]))
            return self.loss(lambda x: state["model"](x) * state["scale"], rows, rng, index)

        if step == 4:
            state["optimizer"].optimizer.add_param_group({"params": [state["scale"]]})
        state["sum"] += batch["inputs"].sum()
        return state, state["optimizer"].step(loss, batch) | {"sum": Mean(state["sum"], 1)}


class _Flip(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        grad = grad.clone()
        grad.view(torch.int32).view(-1)[grad.abs().argmax()] ^= 1 << 3
        return grad


class Faulty(Weighted):
    """Once, a low bit of one rank's gradient flips. The marker stands for the faulty device."""

    def __init__(self, setup, marker, at, rank):
        super().__init__(setup)
        self.marker, self.at, self.rank = marker, at, rank

    def loss(self, model, batch, rng, index, step):
        is_due = model.training and (step, int(os.environ["RANK"])) == (self.at, self.rank)
        if is_due and not os.path.exists(self.marker):
            open(self.marker, "w").close()
            return super().loss(lambda x: _Flip.apply(model(x)), batch, rng, index)
        return super().loss(model, batch, rng, index)
