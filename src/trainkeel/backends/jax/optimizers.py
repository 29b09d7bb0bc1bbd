"""The `optimizer` group. Each makes the same update as its namesake on torch."""

import optax


def adamw(
    schedule: optax.Schedule,
    lr: float,
    weight_decay: float = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformation:
    return optax.adamw(lambda n: lr * schedule(n), b1, b2, eps, weight_decay=weight_decay)


def sgd(
    schedule: optax.Schedule, lr: float, weight_decay: float = 0.0, momentum: float = 0.0
) -> optax.GradientTransformation:
    descend = optax.sgd(lambda n: lr * schedule(n), momentum)
    return optax.chain(optax.add_decayed_weights(weight_decay), descend)
