import copy

import torch
from torch import nn

from starter.torch.classify import Classify
from tests.resume.parts import scaled
from trainkeel.stats import Concat, Loss, Max, Mean


class Distinct(Concat):
    def compute(self):
        return len(set(self.values.tolist()))


class Fading(nn.Module):
    """A layer with a counter, a small tensor and a generator as plain attributes."""

    def __init__(self):
        super().__init__()
        self.calls, self.mean, self.generator = 0, torch.zeros(()), torch.Generator().manual_seed(1)

    def forward(self, x):
        self.too_large_to_save = x.detach().repeat(100, 1)
        if self.training:
            self.calls += 1
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
            x = x + torch.randn(x.shape, generator=self.generator) / 10
        return (x - self.mean) * min(1, 0.5 + self.calls / 50)


def fading(input_shape, num_classes, hidden, dropout):
    layers = nn.Flatten(), Fading(), nn.Dropout(dropout), nn.Linear(input_shape[0], num_classes)
    return nn.Sequential(*layers).eval()  # as from_pretrained leaves a model


def normalised(input_shape, num_classes, hidden, dropout):
    layers = nn.Linear(input_shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(8, num_classes))


class Addressed(Classify):
    """Two updates a step, a loss that reads an attribute, and noise with an address."""

    beta = 1.0

    def train_step(self, state, batch, rng):
        return super().train_step(super().train_step(state, batch, rng)[0], batch, rng)

    def loss(self, model, batch, step, index):
        loss, mask = super().loss(model, batch)["loss"], batch["mask"]
        return {
            "loss": Loss(loss.total * self.beta, loss.weight),
            "beta": Max(self.beta),
            "step": Max(step),
            "misplaced": Mean.of((batch["inputs"][:, 0] - index).abs(), mask),
            "dropping": Max(any(m.training for m in model.modules() if type(m) is nn.Dropout)),
        }

    def metrics(self, model, batch, rng, step, index):
        mask = batch["mask"]
        return super().metrics(model, batch) | {
            "noises": Distinct(torch.randn(len(mask), generator=rng), mask),
            "indices": Distinct(index, mask),
            "at": Max(step),
        }


class OptimizerOnTheTask(Classify):
    def init(self, rng):
        model = self.setup.model().train()
        self.optimizer = torch.optim.Adam(model.parameters())
        return {"model": model}

    def train_step(self, state, batch, rng):
        stats = self.loss(state["model"], batch)
        self.optimizer.zero_grad()
        (stats["loss"].total / stats["loss"].weight).backward()
        self.optimizer.step()
        return state, stats


class Averages:
    """The usual average on torch: a copy of the model. It also changes the model once a process."""

    installed = False

    def on_start(self, run):
        self.copy = copy.deepcopy(run.state["model"]).requires_grad_(False)
        if not self.installed:
            run.state["model"].register_forward_hook(lambda _, __, output: output * 0.9)
            self.installed = True

    def after_step(self, run):
        for own, new in zip(self.copy.parameters(), run.weights.values(), strict=True):
            own.lerp_(new, 0.1)

    def after_evaluation(self, run, metrics):
        run.evaluate("average", self.copy.state_dict())


class AveragesLate:
    average = None

    def after_step(self, run):
        self.average = self.average or torch.optim.swa_utils.AveragedModel(run.state["model"])
        self.average.update_parameters(run.state["model"])


class WarmsUp(Classify):
    def loss(self, model, batch, step):
        return super().loss(model, scaled(batch, min(1, step / 10)))
