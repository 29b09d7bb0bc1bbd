"""`optimizer=muon`: torch's Muon for the hidden matrices, and AdamW for the rest."""

from collections.abc import Sequence

import torch
from torch import nn

from starter.muon import hidden, report
from trainkeel.backends.torch import Combined
from trainkeel.backends.torch.optimizers import adamw


def muon(
    params: list[nn.Parameter],
    model: nn.Module,
    lr: float,
    weight_decay: float = 0.0,
    momentum: float = 0.95,
    ns_steps: int = 5,
    b1: float = 0.9,
    b2: float = 0.95,
    eps: float = 1e-8,
    not_hidden: Sequence[str] = (),
    num_classes: int | None = None,
) -> torch.optim.Optimizer:
    own = set(params)
    named = {name: param for name, param in model.named_parameters() if param in own}
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    outputs = {name: len(p) for name, p in named.items() if p.ndim == 2 and p not in tables}
    taken = hidden(outputs, not_hidden, num_classes)
    report(len(taken), tuple(k for k, p in named.items() if p.ndim >= 2 and k not in taken))

    # As groups, since either may be empty.
    matrices = [{"params": [param for name, param in named.items() if name in taken]}]
    rest = [{"params": [param for name, param in named.items() if name not in taken]}]
    orthogonal = torch.optim.Muon(
        matrices, lr, weight_decay, momentum, ns_steps=ns_steps, adjust_lr_fn="match_rms_adamw"
    )
    return Combined([adamw(rest, lr, weight_decay, b1, b2, eps), orthogonal])
