"""`optimizer=muon`: Optax's Muon for the hidden matrices, and AdamW for the rest."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from starter.muon import ADAMW_RMS, hidden, report
from trainkeel.backends.jax.optimizers import adamw


def muon(
    schedule: optax.Schedule,
    lr: float,
    weight_decay: float = 0.0,
    momentum: float = 0.95,
    ns_steps: int = 5,
    b1: float = 0.9,
    b2: float = 0.95,
    eps: float = 1e-8,
    not_hidden: Sequence[str] = (),
    num_classes: int | None = None,
) -> optax.GradientTransformation:
    def labels(params: Any) -> Any:
        named = {_name(path): array for path, array in jax.tree.leaves_with_path(params)}
        matrices = {name: array for name, array in named.items() if array.ndim == 2}
        outputs = {k: a.shape[1] for k, a in matrices.items() if not k.endswith("embedding")}
        taken = hidden(outputs, not_hidden, num_classes)
        report(len(taken), tuple(k for k, a in named.items() if a.ndim >= 2 and k not in taken))
        return jax.tree.map_with_path(
            lambda path, _: "muon" if _name(path) in taken else "adamw", params
        )

    # Optax would give the rest to Nesterov's Adam, which torch's side doesn't have.
    orthogonal = optax.contrib.muon(
        lambda n: lr * schedule(n),
        ns_steps=ns_steps,
        beta=momentum,
        weight_decay=weight_decay,
        consistent_rms=ADAMW_RMS,
    )
    rest = adamw(schedule, lr, weight_decay, b1, b2, eps)
    return optax.partition({"muon": orthogonal, "adamw": rest}, labels)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
