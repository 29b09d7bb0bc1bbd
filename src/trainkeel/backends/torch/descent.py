"""From a loss function to an update: microbatches, precision, clipping and the optimizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.distributed import device, world_size
from trainkeel.data.source import Batch
from trainkeel.stats import Stats
from trainkeel.task import Setup, State


def prepare(model: nn.Module, setup: Setup) -> nn.Module:
    """Places, shards and compiles `model` in place, so that no wrapper gets into its names."""
    if setup.sharding == "fsdp" and world_size() > 1:
        sync.shard(model)  # moves one block at a time to the device
    model.to(device())
    if setup.compile:
        model.compile()
    return model


def autocast(setup: Setup) -> AbstractContextManager[Any]:
    if setup.precision == "fp32":
        return nullcontext()
    return torch.autocast(device().type, torch.bfloat16)


class Descent:
    """Updates one prepared model. Keep it in the state, so that it is checkpointed."""

    def __init__(
        self, model: nn.Module, setup: Setup, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self.setup = setup
        self.params = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = optimizer or setup.optimizer(self.params)
        self._update = self.optimizer.step
        if optimizer is None:  # one of the user's own may have hooks, or several groups
            self._update = getattr(self.optimizer, "quick_step", self._update)
        self.updates = 0
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self._ranks = sync.Ranks(model, self.params) if world_size() > 1 else None

    def step(self, loss: Callable[[Batch], Stats], batch: Batch) -> Stats:
        """`loss` gives stats whose "loss" is a Loss, with a total and a weight."""
        for param in self.params:
            param.grad = None
        if self.setup.microbatches == 1 and self._ranks is None:
            stats = self._forward(loss, batch)
            (stats["loss"].total / _nonzero(stats["loss"].weight)).backward()
            self._fill_missing_gradients()
        else:
            stats = self._accumulate(loss, batch)
        if self.setup.clip_norm:
            nn.utils.clip_grad_norm_(self.params, self.setup.clip_norm)
        factor = float(self.setup.schedule(self.updates)) * self.setup.lr_scale()
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        self._update()
        self.updates += 1
        return stats

    def state_dict(self) -> dict[str, Any]:
        """Without the hyperparameters, which are the config's to set."""
        return {"updates": self.updates, "state": self.optimizer.state_dict()["state"]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.updates = saved["updates"]
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": saved["state"]})

    def _forward(self, loss: Callable[[Batch], Stats], batch: Batch) -> Stats:
        with autocast(self.setup):
            return loss(batch)

    def _accumulate(self, loss: Callable[[Batch], Stats], batch: Batch) -> Stats:
        count, parts = self.setup.microbatches, []
        for rows in zip(*(array.chunk(count) for array in batch.values()), strict=True):
            stats = self._forward(loss, dict(zip(batch, rows, strict=True)))
            stats["loss"].total.backward()
            parts.append(stats)
        self._fill_missing_gradients()
        # Divided once, by the whole weight: a mean of means is wrong when the masks differ.
        weight = torch.as_tensor(sum(part["loss"].weight for part in parts))
        weight = weight.detach().to(device(), torch.float32)
        if self._ranks:
            weight = self._ranks.combine(weight)
        divisor = _nonzero(weight)
        for param in self.params:
            sync.local(param.grad).div_(divisor)
        return {name: [part[name] for part in parts] for name in parts[0]}

    def _fill_missing_gradients(self) -> None:
        """An unused parameter gets zeros, as in JAX, so that all ranks reduce the same tensors."""
        for param in self.params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)


class LossTask:
    """The usual task: one model, one optimizer. A subclass writes `loss`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def loss(self, model: Any, batch: Batch) -> Stats:
        raise NotImplementedError

    def metrics(self, model: Any, batch: Batch) -> Stats:
        """What an evaluation measures."""
        return self.loss(model, batch)

    def init(self, rng: torch.Generator) -> State:
        model = prepare(self.setup.model(), self.setup)
        return {"model": model, "optimizer": Descent(model, self.setup)}

    def train_step(self, state: State, batch: Batch, rng: torch.Generator) -> tuple[State, Stats]:
        return state, state["optimizer"].step(lambda part: self.loss(state["model"], part), batch)

    def eval_step(self, model: nn.Module, batch: Batch) -> Stats:
        with autocast(self.setup):
            return self.metrics(model, batch)


def _nonzero(weight: Any) -> Any:
    return weight.detach().clamp(min=1e-30) if isinstance(weight, torch.Tensor) else weight or 1
