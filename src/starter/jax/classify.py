from typing import Any

import jax
import jax.numpy as jnp
import optax

from starter.shapes import MOST_CLASSES_IN_CONFUSION, check_labelled, check_logits
from trainkeel.backends.jax import LossTask, compute_dtype
from trainkeel.data import Batch
from trainkeel.stats import Accuracy, Confusion, Loss, Predictions, Stats
from trainkeel.task import Setup


class Classify(LossTask):
    def __init__(self, setup: Setup) -> None:
        check_labelled(setup.data)
        super().__init__(setup)

    def loss(self, model: Any, batch: Batch) -> Stats:
        return {"loss": self._cross_entropy(self.logits(model, batch), batch)}

    def metrics(self, model: Any, batch: Batch) -> Stats:
        logits, labels, mask = self.logits(model, batch), batch["label"].astype(int), batch["mask"]
        predicted, classes = logits.argmax(-1), logits.shape[-1]
        stats = {
            "loss": self._cross_entropy(logits, batch),
            "accuracy": Accuracy.of(predicted == labels, mask),
            "label": Predictions(labels, mask),
            "prediction": Predictions(predicted, mask),
            "probability": Predictions(jax.nn.softmax(logits).max(-1), mask),
        }
        if classes <= MOST_CLASSES_IN_CONFUSION:
            stats["confusion"] = Confusion(
                jnp.zeros((classes, classes)).at[labels, predicted].add(mask)
            )
        return stats

    def logits(self, model: Any, batch: Batch) -> jax.Array:
        inputs = batch["inputs"]
        if inputs.dtype == jnp.uint8:  # pixels travel as bytes
            inputs = inputs / 255
        if inputs.dtype != jnp.float64:  # which data.keep_dtypes has asked for
            inputs = inputs.astype(compute_dtype(self.setup))
        logits = model(inputs)
        check_logits(logits.shape, batch["label"].shape)
        return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))

    def _cross_entropy(self, logits: jax.Array, batch: Batch) -> Loss:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"].astype(int))
        return Loss.of(losses, batch["mask"])
