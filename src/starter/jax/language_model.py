from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental.multihost_utils import process_allgather

from starter.jax.cross_entropy import cross_entropy
from starter.shapes import check_isolation, check_logits, check_tokens
from trainkeel.backends.jax import LossTask, Weights
from trainkeel.data import Batch
from trainkeel.stats import Accuracy, Loss, Stats, Work
from trainkeel.task import Setup, State


class LanguageModel(LossTask):
    """Predicts `targets` from `inputs`. A token counts by its `weights`, where those are given.

    Where the batch has `positions`, each 0 among them starts a document that sees no other.
    """

    def __init__(self, setup: Setup) -> None:
        check_tokens(setup.data)
        super().__init__(setup)
        if shape := setup.data.shapes.get("positions"):
            check_isolation(self._trial, setup.data.num_classes, shape[0])

    def loss(self, model: Any, batch: Batch) -> Stats:
        logits = _logits(model, batch["inputs"], batch.get("positions"))
        targets = batch["targets"].astype(int)
        check_logits(logits.shape, targets.shape)
        weights = batch["mask"][:, None] * batch.get("weights", jnp.ones(targets.shape))
        tokens = batch["mask"].sum() * targets.shape[1]
        return {
            "loss": Loss.of(cross_entropy(logits, targets), weights),
            "accuracy": Accuracy.of(logits.argmax(-1) == targets, weights),
            "work": Work(tokens, tokens * float(getattr(model, "flops_per_token", 0))),
        }

    def logits_at(self, state: State, tokens: np.ndarray, position: int) -> np.ndarray:
        """For the token after `position` in each row. Every rank must call it, with the same."""
        return process_allgather(self._logits_at(state["model"], tokens, position), tiled=True)

    @cached_property
    def _logits_at(self) -> Any:
        def logits(weights: Weights, tokens: jax.Array, position: jax.Array) -> jax.Array:
            return self.descent.bind(weights)(tokens)[:, position].astype(jnp.float32)

        return jax.jit(logits)

    def _trial(self, tokens: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
        """Returns the logits of a new model, whose weights exist only within this one program."""

        def logits(key: jax.Array, tokens: jax.Array, positions: jax.Array | None) -> jax.Array:
            model = self.make_model(nnx.Rngs(key))
            model.eval()
            return _logits(model, tokens, positions)

        return np.asarray(jax.jit(logits)(jax.random.key(0), tokens, positions))


def _logits(model: Any, tokens: jax.Array, positions: jax.Array | None) -> jax.Array:
    return model(tokens) if positions is None else model(tokens, positions=positions)
