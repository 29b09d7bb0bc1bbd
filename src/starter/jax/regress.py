from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from starter.regression import check_outputs, scores, with_outputs
from trainkeel.backends.jax import LossTask, compute_dtype
from trainkeel.data import Batch
from trainkeel.stats import Loss, Stats
from trainkeel.task import Setup


class Regress(LossTask):
    """The model predicts (label - mean) / std, so that one learning rate suits any units."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(with_outputs(setup))
        self.mean, self.std = np.asarray(setup.data.label_mean), np.asarray(setup.data.label_std)

    def loss(self, model: Any, batch: Batch) -> Stats:
        errors = self.outputs(model, batch) - (batch["label"] - self.mean) / self.std
        scaled, shown = errors**2, (errors * self.std) ** 2
        # The value is in the label's units, and the gradient is that of the scaled error.
        losses = jax.lax.stop_gradient(shown) + (scaled - jax.lax.stop_gradient(scaled))
        return {"loss": Loss.of(losses.reshape(len(losses), -1).mean(1), batch["mask"])}

    def metrics(self, model: Any, batch: Batch) -> Stats:
        outputs = self.outputs(model, batch)
        return scores(outputs, batch["label"], batch["mask"], self.mean, self.std)

    def outputs(self, model: Any, batch: Batch) -> jax.Array:
        inputs = batch["inputs"]
        if inputs.dtype == jnp.uint8:  # pixels travel as bytes
            inputs = inputs / 255
        if inputs.dtype != jnp.float64:  # which data.keep_dtypes has asked for
            inputs = inputs.astype(compute_dtype(self.setup))
        outputs = model(inputs)
        check_outputs(outputs.shape, batch["label"].shape)
        wide = jnp.promote_types(outputs.dtype, jnp.float32)
        return outputs.astype(wide).reshape(batch["label"].shape)
