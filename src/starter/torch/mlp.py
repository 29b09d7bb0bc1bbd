import math
from itertools import pairwise

import torch
from torch import nn


class MLP(nn.Module):
    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, hidden: list[int], dropout: float
    ) -> None:
        super().__init__()
        widths = [math.prod(input_shape), *hidden]
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(widths[-1], num_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.reshape(len(x), -1)
        for layer in self.layers:
            x = self.dropout(layer(x).relu())
        return self.head(x)
