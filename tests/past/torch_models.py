"""A negative input spoils the output of `log`, and a zero only the gradient of `gate`."""

import torch
from torch import nn


class Log(nn.Module):
    def forward(self, x):
        return (x + 1).log()


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return (x * self.scale).abs().sqrt()


class Net(nn.Module):
    def __init__(self, hidden, dropout):
        super().__init__()
        self.log, self.gate, self.norm = Log(), Gate(), nn.BatchNorm1d(6)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.norm(self.gate(self.log(x))))


class FillsGaps(nn.Linear):
    def __init__(self, hidden, dropout):
        super().__init__(6, 3)

    def forward(self, x):
        return super().forward(x.nan_to_num())
