"""Flow matching on images, and a small U-Net for it. starter/flow.py has the loss."""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import NonNegativeInt, PositiveInt

from starter.flow import TIME_FEATURES, as_image, check_images, check_model, flow_loss, sample_noise
from starter.shapes import image_shape
from trainkeel.backends.jax import LossTask
from trainkeel.data import Batch
from trainkeel.stats import Stats
from trainkeel.task import Setup


class Flow(LossTask):
    def __init__(self, setup: Setup, samples: NonNegativeInt, sample_steps: PositiveInt) -> None:
        super().__init__(setup)
        self.shape = check_images(setup.data)
        self.samples, self.sample_steps = samples, sample_steps

    def make_model(self, rngs: nnx.Rngs) -> nnx.Module:
        model = super().make_model(rngs)
        check_model(model)
        return model

    def loss(self, model: Any, batch: Batch, rng: jax.Array) -> Stats:
        keys = jax.random.split(rng, len(batch["mask"]))
        return {"loss": flow_loss(model, batch, *jax.vmap(self._draw)(keys))}

    def metrics(self, model: Any, batch: Batch, index: jax.Array) -> Stats:
        """Each example's index seeds its noise and its time, so the batch size changes neither."""
        keys = jax.vmap(jax.random.key)(index)
        stats: Stats = {"loss": flow_loss(model, batch, *jax.vmap(self._draw)(keys))}
        if self.samples:
            start = jnp.asarray(sample_noise(self.samples, self.shape))
            stats["samples"] = as_image(sample(model, start, self.sample_steps))
        return stats

    def _draw(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        for_noise, for_time = jax.random.split(key)
        noise = jax.random.normal(for_noise, self.shape, jnp.float32)
        return noise, jax.random.uniform(for_time, (), jnp.float32)


def sample(model: Any, noise: jax.Array, steps: int) -> jax.Array:
    """Follows the velocity by Euler's method. Returns images whose pixels go from -1 to 1."""

    def advance(step: jax.Array, points: jax.Array) -> jax.Array:
        return points + model(points, jnp.full(len(noise), step / steps, noise.dtype)) / steps

    return jax.lax.fori_loop(0, steps, advance, noise)


class Block(nnx.Module):
    """A convolution that changes the width, and a residual one that sees the time."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, stride: int = 1) -> None:
        self.first = nnx.Conv(inputs, outputs, (3, 3), stride, padding=1, rngs=rngs)
        self.norm = nnx.GroupNorm(outputs, num_groups=1, rngs=rngs)
        self.time = nnx.Linear(TIME_FEATURES, 2 * outputs, rngs=rngs)
        self.second = nnx.Conv(outputs, outputs, (3, 3), padding=1, rngs=rngs)

    def __call__(self, x: jax.Array, features: jax.Array) -> jax.Array:
        x = self.first(x)
        scale, shift = jnp.split(self.time(features)[:, None, None], 2, 3)
        return x + self.second(nnx.silu(self.norm(x) * (1 + scale) + shift))


class UNet(nnx.Module):
    def __init__(
        self, input_shape: tuple[int, ...], channels: list[PositiveInt], rngs: nnx.Rngs
    ) -> None:
        self.shape, self.channels_first = image_shape(input_shape, halvings=0)
        halving = [Block(a, b, rngs, stride=2) for a, b in pairwise(channels)]
        self.down = nnx.List([Block(self.shape[2], channels[0], rngs), *halving])
        self.up = nnx.List(Block(a + b, b, rngs) for a, b in pairwise(channels[::-1]))
        self.head = nnx.Linear(channels[0], self.shape[2], rngs=rngs)

    def __call__(self, images: jax.Array, times: jax.Array) -> jax.Array:
        x = jnp.moveaxis(images, 1, 3) if self.channels_first else images.reshape(-1, *self.shape)
        features, skips = jnp.cos(jnp.pi * times[:, None] * jnp.arange(TIME_FEATURES)), []
        for block in self.down:
            x = block(x, features)
            skips.append(x)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            doubled = x.repeat(2, 1).repeat(2, 2)[:, : skip.shape[1], : skip.shape[2]]
            x = block(jnp.concatenate([doubled, skip], 3), features)
        x = self.head(x)
        return jnp.moveaxis(x, 3, 1) if self.channels_first else x.reshape(images.shape)
