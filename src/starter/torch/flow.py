"""Flow matching on images, and a small U-Net for it. starter/flow.py has the loss."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import nn
from torch.nn.functional import interpolate, silu

from starter.flow import TIME_FEATURES, as_image, check_images, check_model, flow_loss, sample_noise
from starter.shapes import image_shape
from trainkeel.backends.torch import LossTask
from trainkeel.data import Batch
from trainkeel.stats import Stats
from trainkeel.task import Setup, State


class Flow(LossTask):
    def __init__(self, setup: Setup, samples: NonNegativeInt, sample_steps: PositiveInt) -> None:
        super().__init__(setup)
        self.shape = check_images(setup.data)
        self.samples, self.sample_steps = samples, sample_steps

    def init(self, rng: torch.Generator) -> State:
        state = super().init(rng)
        check_model(state["model"].forward)
        return state

    def loss(self, model: nn.Module, batch: Batch) -> Stats:
        rows, device = len(batch["mask"]), batch["mask"].device
        noise = torch.randn(rows, *self.shape, device=device)  # torch's RNG is seeded for each step
        return {"loss": flow_loss(model, batch, noise, torch.rand(rows, device=device))}

    @torch.compiler.disable  # which would trace NumPy's draws, and unroll the sampling loop
    def metrics(self, model: nn.Module, batch: Batch, index: torch.Tensor) -> Stats:
        """Each example's index seeds its noise and its time, so the batch size changes neither."""
        on_device = partial(torch.as_tensor, dtype=torch.float32, device=index.device)
        rngs = [np.random.default_rng(number) for number in index.tolist()]
        noise = on_device(np.stack([rng.normal(size=self.shape) for rng in rngs]))
        times = on_device([rng.random() for rng in rngs])
        stats: Stats = {"loss": flow_loss(model, batch, noise, times)}
        if self.samples:
            start = on_device(sample_noise(self.samples, self.shape))
            stats["samples"] = as_image(sample(model, start, self.sample_steps))
        return stats


def sample(model: Any, noise: torch.Tensor, steps: int) -> torch.Tensor:
    """Follows the velocity by Euler's method. Returns images whose pixels go from -1 to 1."""
    points = noise
    for step in range(steps):
        points = points + model(points, noise.new_full([len(noise)], step / steps)) / steps
    return points


class Block(nn.Module):
    """A convolution that changes the width, and a residual one that sees the time."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.first = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        self.norm = nn.GroupNorm(1, outputs)
        self.time = nn.Linear(TIME_FEATURES, 2 * outputs)
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1)

    def forward(self, x: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        scale, shift = self.time(features)[:, :, None, None].chunk(2, 1)
        return x + self.second(silu(self.norm(x) * (1 + scale) + shift))


class UNet(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], channels: list[PositiveInt]) -> None:
        super().__init__()
        self.shape, self.channels_first = image_shape(input_shape, halvings=0)
        halving = [Block(a, b, stride=2) for a, b in pairwise(channels)]
        self.down = nn.ModuleList([Block(self.shape[2], channels[0]), *halving])
        self.up = nn.ModuleList(Block(a + b, b) for a, b in pairwise(channels[::-1]))
        self.head = nn.Conv2d(channels[0], self.shape[2], 1)

    def forward(self, images: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        x = images if self.channels_first else images.reshape(-1, *self.shape).movedim(3, 1)
        angles = torch.pi * times[:, None] * torch.arange(TIME_FEATURES, device=times.device)
        features, skips = angles.cos(), []
        for block in self.down:
            x = block(x, features)
            skips.append(x)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([interpolate(x, skip.shape[2:]), skip], 1), features)
        x = self.head(x)
        return x if self.channels_first else x.movedim(1, 3).reshape(images.shape)
