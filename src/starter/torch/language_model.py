import numpy as np
import torch
from torch import nn

from starter.shapes import check_logits, check_tokens
from trainkeel.backends.torch import LossTask, autocast
from trainkeel.data import Batch
from trainkeel.stats import Accuracy, Loss, Stats, Work
from trainkeel.task import Setup, State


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
        tokens = batch["mask"].sum() * targets.shape[1]
        return {
            "loss": Loss.of(losses.view(targets.shape), weights),
            "accuracy": Accuracy.of(logits.argmax(-1) == targets, weights),
            "work": Work(tokens, tokens * float(getattr(model, "flops_per_token", 0))),
        }

    def logits_at(self, state: State, tokens: np.ndarray, position: int) -> np.ndarray:
        """For the token after `position` in each row. Every rank must call it, with the same."""
        model = state["model"]
        modes = {module: module.training for module in model.modules()}
        rows = torch.as_tensor(tokens, device=next(model.parameters()).device)
        with torch.no_grad(), autocast(self.setup):
            logits = model.eval()(rows)[:, position]
        for module, mode in modes.items():
            module.training = mode
        return logits.float().cpu().numpy()
