from typing import Any

import jax.numpy as jnp
import optax

from starter.shapes import check_logits, check_tokens
from trainkeel.backends.jax import LossTask
from trainkeel.data import Batch
from trainkeel.stats import Accuracy, Loss, Stats
from trainkeel.task import Setup


class LanguageModel(LossTask):
    """Predicts `targets` from `inputs`. A token counts by its `weights`, where those are given."""

    def __init__(self, setup: Setup) -> None:
        check_tokens(setup.data)
        super().__init__(setup)

    def loss(self, model: Any, batch: Batch) -> Stats:
        logits, targets = model(batch["inputs"]), batch["targets"].astype(int)
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        check_logits(logits.shape, targets.shape)
        weights = batch["mask"][:, None] * batch.get("weights", jnp.ones(targets.shape))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return {
            "loss": Loss.of(losses, weights),
            "accuracy": Accuracy.of(logits.argmax(-1) == targets, weights),
        }
