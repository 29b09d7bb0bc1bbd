from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from starter.jax.cross_entropy import cross_entropy
from starter.shapes import check_isolation, check_logits, check_tokens
from trainkeel.backends.jax import LossTask, Weights
from trainkeel.data import Batch
from trainkeel.engine import LiveRun
from trainkeel.stats import Accuracy, Loss, Stats, Work
from trainkeel.task import Setup, State


class LanguageModel(LossTask):
    """Predicts `targets` from `inputs`. A token counts by its `weights`, where those are given.

    Where the batch has `positions`, each 0 among them starts a document that sees no other.
    """

    def __init__(self, setup: Setup) -> None:
        check_tokens(setup.data)
        super().__init__(setup)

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

    def on_start(self, run: LiveRun) -> None:
        data = self.setup.data
        if "positions" not in data.shapes:
            return

        def logits(tokens: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
            found = self._logits_at(run.state["model"], tokens, np.arange(len(tokens.T)), positions)
            return process_allgather(found, tiled=True)

        precise = self.setup.precision == "fp32"
        check_isolation(logits, data.num_classes, data.shapes["positions"][0], precise)

    def logits_at(self, state: State, tokens: np.ndarray, position: int) -> np.ndarray:
        """For the token after `position` in each row. Every rank must call it, with the same."""
        return process_allgather(self._logits_at(state["model"], tokens, position), tiled=True)

    @cached_property
    def _logits_at(self) -> Any:
        def logits(
            weights: Weights, tokens: jax.Array, at: Any, positions: Any = None
        ) -> jax.Array:
            return _logits(self.descent.bind(weights), tokens, positions)[:, at].astype(jnp.float32)

        return jax.jit(logits)


def _logits(model: Any, tokens: jax.Array, positions: jax.Array | None) -> jax.Array:
    return model(tokens) if positions is None else model(tokens, positions=positions)
