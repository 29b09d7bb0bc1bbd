"""A train step of one's own: two networks, two optimizers, logged images and a new metric."""

import math
import zlib
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

from starter.shapes import image_shape
from trainkeel import UsageError
from trainkeel.backends.torch import Descent, autocast, prepare
from trainkeel.data import Batch
from trainkeel.stats import Image, Loss, Stat, Stats
from trainkeel.task import Setup, State

IMAGES_LOGGED = 16


class Generator(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], noise: int, hidden: list[int]) -> None:
        super().__init__()
        self.noise, self.shape = noise, input_shape
        self.layers = _mlp([noise, *hidden, math.prod(input_shape)])

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        return self.layers(noise).view(-1, *self.shape).sigmoid()


@dataclass
class PixelDistance(Stat):
    """The Fréchet distance between real and generated images, with pixels taken as independent.

    A mean of batches' distances would depend on the batch size. Sums don't.
    """

    count: Any
    sums: Any  # [real or generated, pixel]
    squares: Any
    better = "min"

    def compute(self) -> float:
        mean = self.sums / self.count
        spread = np.sqrt(np.maximum(self.squares / self.count - mean**2, 0))
        return np.square(mean[0] - mean[1]).sum() + np.square(spread[0] - spread[1]).sum()


class GAN:
    """The generator is `state["model"]`, so it is the one that is evaluated and exported."""

    def __init__(self, setup: Setup, critic_hidden: list[int]) -> None:
        shape = setup.data.input_shape or ()
        if len(shape) not in (2, 3):
            raise UsageError(f"task=gan needs images as inputs, not {setup.data.shapes}.")
        self.setup, self.critic_widths = setup, [math.prod(shape), *critic_hidden, 1]
        self.image, self.channels_first = image_shape(shape, halvings=0)

    def init(self, rng: torch.Generator) -> State:
        generator = prepare(self.setup.model(), self.setup)
        if not hasattr(generator, "noise"):
            raise UsageError("task=gan needs model=generator. Try experiment=gan.")
        critic = prepare(nn.Sequential(nn.Flatten(), *_mlp(self.critic_widths)), self.setup)
        return {
            "model": generator,
            "optimizer": Descent(generator, self.setup),
            "critic": critic,
            "critic_optimizer": Descent(critic, self.setup),
        }

    def train_step(self, state: State, batch: Batch, rng: torch.Generator) -> tuple[State, Stats]:
        generator, critic = state["model"], state["critic"]

        def generate(mask: torch.Tensor) -> torch.Tensor:  # torch's RNG is seeded for each step
            return generator(torch.randn(len(mask), generator.noise, device=mask.device))

        def critic_loss(part: Batch) -> Stats:
            with torch.no_grad():
                fake = generate(part["mask"])
            on_real, on_fake = critic(torch.cat([_pixels(part), fake])).float().view(2, -1)
            return {"loss": Loss.of(softplus(-on_real) + softplus(on_fake), part["mask"])}

        def generator_loss(part: Batch) -> Stats:
            fake = generate(part["mask"])
            losses = softplus(-critic(fake).float().view(-1))
            return {"loss": Loss.of(losses, part["mask"]), "samples": self._shown(fake)}

        judged = state["critic_optimizer"].step(critic_loss, batch)
        stats = state["optimizer"].step(generator_loss, batch)
        return state, stats | {"critic_loss": judged["loss"]}

    def eval_step(self, model: Generator, batch: Batch) -> Stats:
        real, mask = _pixels(batch), batch["mask"]
        # Each example seeds its own noise, so that no batch size or rank changes the result.
        seeds = [zlib.crc32(row.tobytes()) for row in batch["inputs"].cpu().numpy()]
        noise = np.stack([np.random.default_rng(seed).normal(size=model.noise) for seed in seeds])
        with autocast(self.setup):
            fake = model(torch.from_numpy(noise).to(real))
        both = torch.stack([real, fake.float()]).flatten(2)
        masked = both * mask[:, None]
        return {"distance": PixelDistance(mask.sum(), masked.sum(1), (masked * both).sum(1))}

    def _shown(self, images: torch.Tensor) -> Image:
        images = images[:IMAGES_LOGGED].detach().float()
        return Image(images.movedim(1, -1) if self.channels_first else images.view(-1, *self.image))


def _pixels(batch: Batch) -> torch.Tensor:
    inputs = batch["inputs"]
    return inputs / 255 if inputs.dtype == torch.uint8 else inputs.float()


def _mlp(widths: list[int]) -> nn.Sequential:
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])
