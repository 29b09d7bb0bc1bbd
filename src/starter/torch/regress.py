import functools

import torch
from torch import nn

from starter.regression import check_outputs, scores, with_outputs
from trainkeel.backends.torch import LossTask
from trainkeel.data import Batch
from trainkeel.stats import Loss, Stats
from trainkeel.task import Setup


class Regress(LossTask):
    """The model predicts (label - mean) / std, so that one learning rate suits any units."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(with_outputs(setup))
        self.scale = functools.cache(self._scale)  # so that it is copied to the device once

    def loss(self, model: nn.Module, batch: Batch) -> Stats:
        outputs = self.outputs(model, batch)
        mean, std = self.scale(outputs.device, outputs.dtype)
        errors = outputs - (batch["label"] - mean) / std
        scaled, shown = errors**2, (errors * std) ** 2
        # The value is in the label's units, and the gradient is that of the scaled error.
        losses = shown.detach() + (scaled - scaled.detach())
        return {"loss": Loss.of(losses.reshape(len(losses), -1).mean(1), batch["mask"])}

    def metrics(self, model: nn.Module, batch: Batch) -> Stats:
        outputs = self.outputs(model, batch)
        mean, std = self.scale(outputs.device, outputs.dtype)
        return scores(outputs, batch["label"].to(outputs.dtype), batch["mask"], mean, std)

    def outputs(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        inputs = batch["inputs"]
        # Pixels travel as bytes.
        outputs = model(inputs / 255 if inputs.dtype == torch.uint8 else _wide(inputs))
        check_outputs(outputs.shape, batch["label"].shape)
        return _wide(outputs).reshape(batch["label"].shape)

    def _scale(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        data = self.setup.data
        return torch.tensor([data.label_mean, data.label_std], device=device, dtype=dtype)


def _wide(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype == torch.float64 else values.float()
