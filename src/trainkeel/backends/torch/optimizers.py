"""The `optimizer` group: torch's own, fused, and made to take every kind of gradient."""

from collections.abc import Iterable
from typing import Any

import torch

from trainkeel.backends.torch import sync


class AdamW(torch.optim.AdamW):
    _has_hooks = False

    def register_step_pre_hook(self, hook: Any) -> Any:
        self._has_hooks = True
        return super().register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> Any:
        self._has_hooks = True
        return super().register_step_post_hook(hook)

    @torch.no_grad()
    def quick_step(self) -> None:
        """`step`, without the wrappers and checks that a small model's update would feel."""
        if self._has_hooks or "step" in self.__dict__:  # a scheduler wraps it, to see that it ran
            self.step()
            return
        work: dict[Any, list[Any]] = {}  # a kernel takes one dtype, on one device
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                state = self.state[param]
                if not state or grad.is_sparse or not group["fused"] or group["amsgrad"]:
                    self.step()  # which makes the state
                    return
                row = param, grad, state["exp_avg"], state["exp_avg_sq"], state["step"]
                work.setdefault((index, param.dtype, param.get_device()), []).append(row)
        for (index, _, _), rows in work.items():
            group, (*tensors, steps) = self.param_groups[index], zip(*rows, strict=True)
            # These two are all that `step` comes to. The tests compare the results bit for bit.
            torch._foreach_add_(steps, 1)
            torch._fused_adamw_(
                *tensors,
                [],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )


def adamw(
    params: Iterable[Any],
    lr: float,
    weight_decay: float = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> torch.optim.Optimizer:
    """`params` are tensors or groups, as for any optimizer of torch's."""
    optimizer = AdamW(params, lr, (float(b1), float(b2)), eps, weight_decay, fused=True)
    torch.optim.Optimizer.register_step_pre_hook(optimizer, _fit_for_fusing)
    return optimizer


def sgd(
    params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.0
) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(params, lr, momentum, weight_decay=weight_decay, fused=True)
    optimizer.register_step_pre_hook(_fit_for_fusing)
    return optimizer


def _fit_for_fusing(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """The fused kernels take dense real tensors, with momentum for all of them or for none."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            if grad.is_sparse:
                param.grad = grad.to_dense()
            if not _can_fuse(param, optimizer):
                group["fused"] = False
            if group.get("momentum") and not group["dampening"] and not optimizer.state[param]:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def _can_fuse(param: torch.Tensor, optimizer: torch.optim.Optimizer) -> bool:
    if isinstance(optimizer, AdamW):
        return not param.is_complex()
    # Fused SGD takes no sharded tensor, and on a CPU it gets 16-bit ones wrong without an error.
    return param.dtype in (torch.float32, torch.float64) and not sync.is_sharded(param)
