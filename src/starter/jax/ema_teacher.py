"""A train step of one's own: a student that also learns from a moving average of itself."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from starter.jax.classify import Classify
from trainkeel import UsageError
from trainkeel.data import Batch
from trainkeel.stats import Loss, Mean, Stats
from trainkeel.task import Setup, State


class EmaTeacher(Classify):
    """The teacher is `state["model"]`, so it is the one that is evaluated and exported."""

    def __init__(self, setup: Setup, decay: float, consistency: float) -> None:
        if not 0 <= decay < 1:
            raise UsageError(f"task.decay={decay} must be at least 0 and less than 1.")
        super().__init__(setup)
        self.decay, self.consistency = decay, consistency

    def init(self, rng: jax.Array) -> State:
        weights = self.network.init(rng)
        return {"model": weights, "student": weights, "optimizer": self.descent.init(weights)}

    def after_init_from(self, state: State) -> State:
        # A copy, because a step takes over its state's memory, and can't do that twice.
        return state | {"student": jax.tree.map(jnp.copy, state["model"])}

    def train_step(self, state: State, batch: Batch, rng: jax.Array) -> tuple[State, Stats]:
        def loss(student: Any, part: Batch) -> Stats:
            logits, mask = self.logits(student, part), part["mask"]
            taught = self.logits(self.descent.bind(state["model"]), part)  # no key: no dropout
            gaps = jnp.square(jax.nn.softmax(logits) - jax.nn.softmax(taught)).sum(-1)
            labels = part["label"].astype(int)
            errors = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return {
                "loss": Loss.of(errors + self.consistency * gaps, mask),
                "disagreement": Mean.of(gaps, mask),
            }

        student, optimizer, stats = self.descent.step(
            loss, state["student"], state["optimizer"], batch, rng
        )
        params, buffers = self.network.split(student)
        before, _ = self.network.split(state["model"])
        teacher = optax.incremental_update(params, before, 1 - self.decay) | buffers
        return {"model": teacher, "student": student, "optimizer": optimizer}, stats
