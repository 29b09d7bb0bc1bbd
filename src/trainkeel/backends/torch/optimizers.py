"""The `optimizer` group. Each makes the same update as its namesake on JAX."""

from collections.abc import Iterable

import torch
from torch.optim.adamw import adamw as adamw_update


class AdamW(torch.optim.AdamW):
    @torch.no_grad()
    def quick_step(self) -> None:
        """`step`, without the hooks and checks that a small model's update would feel."""
        (group,) = self.param_groups
        params, (beta1, beta2) = group["params"], group["betas"]
        states = [self.state[param] for param in params]
        if not all(states):  # `step` makes them
            self.step()
            return
        adamw_update(
            params,
            [param.grad for param in params],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            **{name: group[name] for name in ("lr", "weight_decay", "eps", "fused", "amsgrad")},
            beta1=beta1,
            beta2=beta2,
            maximize=False,
        )


def adamw(
    params: Iterable[torch.Tensor],
    lr: float,
    weight_decay: float = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    return AdamW(params, lr, (b1, b2), eps, weight_decay, fused=True)


def sgd(
    params: Iterable[torch.Tensor], lr: float, weight_decay: float = 0.0, momentum: float = 0.0
) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay, fused=True)
