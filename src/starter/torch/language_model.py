import torch
from torch import nn

from starter.shapes import check_logits, check_tokens
from trainkeel.backends.torch import LossTask
from trainkeel.data import Batch
from trainkeel.stats import Accuracy, Loss, Stats
from trainkeel.task import Setup


class LanguageModel(LossTask):
    """Predicts `targets` from `inputs`. A token counts by its `weights`, where those are given."""

    def __init__(self, setup: Setup) -> None:
        check_tokens(setup.data)
        super().__init__(setup)

    def loss(self, model: nn.Module, batch: Batch) -> Stats:
        logits, targets = model(batch["inputs"]).float(), batch["targets"].long()
        check_logits(logits.shape, targets.shape)
        weights = batch["mask"][:, None] * batch.get("weights", torch.ones_like(targets))
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), reduction="none"
        )
        return {
            "loss": Loss.of(losses.view(targets.shape), weights),
            "accuracy": Accuracy.of(logits.argmax(-1) == targets, weights),
        }
