import math
from itertools import pairwise

import torch
from torch import nn

from starter.shapes import image_shape
from starter.torch.mlp import MLP


class Stage(nn.Module):
    """A 3 x 3 convolution, 2 x 2 pooling and batch norm."""

    def __init__(self, inputs: int, outputs: int, batch_norm: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=not batch_norm)
        self.norm = nn.BatchNorm2d(outputs) if batch_norm else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.conv(x).contiguous(memory_format=torch.channels_last)  # much quicker to pool
        return self.norm(nn.functional.max_pool2d(y, 2)).relu()


class CNN(nn.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        channels: list[int],
        hidden: list[int],
        batch_norm: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        self.shape, self.channels_first = image_shape(input_shape, len(channels))
        height, width, colours = self.shape
        depths = [colours, *channels]
        self.stages = nn.ModuleList(Stage(a, b, batch_norm) for a, b in pairwise(depths))
        features = math.prod([height >> len(channels), width >> len(channels), depths[-1]])
        self.dropout = nn.Dropout(dropout)
        self.mlp = MLP((features,), num_classes, hidden, dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.channels_first:
            x = x.reshape(-1, *self.shape).movedim(3, 1)
        for stage in self.stages:
            x = stage(x)
        return self.mlp(self.dropout(x.movedim(1, 3)))
