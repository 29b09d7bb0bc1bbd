"""The `optimizer` group. Each makes the same update as its namesake on JAX."""

from collections.abc import Iterable

import torch


def adamw(
    params: Iterable[torch.Tensor],
    lr: float,
    weight_decay: float = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr, (b1, b2), eps, weight_decay, fused=True)


def sgd(
    params: Iterable[torch.Tensor], lr: float, weight_decay: float = 0.0, momentum: float = 0.0
) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay, fused=True)
