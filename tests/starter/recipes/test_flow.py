"""experiment=flow, against distributions whose velocity is known."""

import importlib

import numpy as np
import pytest

from starter.data.digits import digits
from starter.flow import as_image, flow_loss
from tests.harness import Run, backends, needs_backend, sampled_on
from trainkeel.data import DataSpec
from trainkeel.drill import run_drill
from trainkeel.loggers import Logger
from trainkeel.stats import Image
from trainkeel.task import Setup

TINY = "experiment=flow", "model.channels=[4]", "task.samples=3", "task.sample_steps=2"
KEEP_IMAGES = f"+logger.images._target_={__name__}.KeepsImages"


class KeepsImages(Logger):
    def start(self, run):
        self.folder = run.folder

    def write(self, step, values):
        for key, value in values.items():
            if isinstance(value, Image):
                np.save(self.folder / f"{key.replace('/', '_')}.npy", value.value)


def test_the_true_velocity_of_one_image_has_no_loss():
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (3, 4, 2), np.uint8)
    batch = {"inputs": np.stack([pixels] * 5), "mask": np.ones(5)}
    image, noise, times = pixels / 127.5 - 1, rng.normal(size=(5, 3, 4, 2)), rng.random(5)

    def towards_it(points, times):
        return (image - points) / (1 - times[:, None, None, None])

    assert flow_loss(towards_it, batch, noise, times).compute() == pytest.approx(0, abs=1e-12)
    still = flow_loss(lambda points, _: 0 * points, batch, noise, times).compute()
    assert still == pytest.approx(np.mean((image - noise) ** 2))
    shown = as_image(np.broadcast_to(image[:, :1, :1], (2, 3, 5, 6))).value
    np.testing.assert_allclose(shown, np.broadcast_to(pixels[:, 0, 0] / 255, (2, 5, 6, 3)))


@pytest.mark.parametrize("backend", backends())
def test_the_true_velocity_of_a_gaussian_gives_its_samples(backend):
    mean, std, noise = 0.3, 0.5, np.linspace(-2, 2, 9, dtype=np.float32)

    def velocity(points, t):
        slope = (t * std**2 - (1 - t)) / ((t * std) ** 2 + (1 - t) ** 2)
        return mean + slope * (points - t * mean)

    arrays = importlib.import_module("torch" if backend == "torch" else "jax.numpy")
    sample = importlib.import_module(f"starter.{backend}.flow").sample
    found = sample(velocity, arrays.asarray(noise), 400)
    np.testing.assert_allclose(found, mean + std * noise, atol=0.01)


@needs_backend("torch")
def test_the_samples_take_as_many_steps_as_were_asked_for():
    import torch

    from starter.torch.flow import Flow

    seen, setup = [], Setup(DataSpec({"inputs": (2, 2)}, {}, None), None, None, None)
    batch = {"inputs": torch.zeros(3, 2, 2), "mask": torch.ones(3)}
    task = Flow(setup, samples=1, sample_steps=4)
    task.metrics(lambda points, times: seen.append(times) or points, batch, torch.arange(3))
    assert torch.cat(seen[1:]).tolist() == [0, 0.25, 0.5, 0.75]


@needs_backend("jax")
def test_on_jax_an_example_keeps_its_noise_in_any_batch():
    """The test below shows it through train.py, which on JAX takes long to compile."""
    import jax
    from flax import nnx

    from starter.jax.flow import Flow, UNet

    task, images = Flow.__new__(Flow), np.random.default_rng(0).random((6, 5, 7, 3), "f4")
    task.shape, task.samples = images.shape[1:], 0

    @jax.jit
    def total(index):
        batch = {"inputs": jax.numpy.asarray(images)[index], "mask": np.ones(len(index))}
        return task.metrics(lambda points, _: points, batch, index)["loss"].total

    assert total(np.arange(6)) == pytest.approx(total(np.r_[4, 2, 0]) + total(np.r_[1, 3, 5]))
    made = jax.eval_shape(lambda: UNet(task.shape, [4, 6], nnx.Rngs(0))(images, np.zeros(6)))
    assert made.shape == images.shape


@pytest.mark.slow
@sampled_on("torch")
def test_it_logs_samples_and_an_eval_loss_that_no_batch_size_changes(backend, tmp_path):
    """The images are in colour, in bytes, and of a size that doesn't halve evenly."""
    images = np.random.default_rng(0).integers(0, 256, (50, 5, 7, 3), np.uint8)
    labels = np.arange(25) % 2
    arrays = {"x_train": images[:25], "x_test": images[25:], "y_train": labels, "y_test": labels}
    np.savez(tmp_path / "images.npz", **arrays)
    job = f"backend={backend}", "data=arrays", f"data.path={tmp_path}/images.npz"
    run = Run(tmp_path / "run", *TINY, *job, "model.channels=[4,6]", "train.steps=8")
    run.train(KEEP_IMAGES)

    logged = run.result["metrics"]
    assert logged["eval/ema/loss"] != logged["eval/loss"]
    again = run.evaluated("evaluator.batch_size=3", "checkpoint=ema")
    assert again["metrics"]["eval/loss"] == pytest.approx(logged["eval/ema/loss"], rel=1e-6)
    own, averaged = (np.load(run.dir / f"eval{name}_samples.npy") for name in ("", "_ema"))
    assert own.shape == averaged.shape == (3, 5, 7, 3) and not np.allclose(own, averaged)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends())
def test_its_samples_are_nearer_to_digits_than_shuffled_pixels_are(backend, tmp_path):
    run = Run(tmp_path / "run", "experiment=flow", f"backend={backend}", "task.samples=100")
    run.train(KEEP_IMAGES)
    data = digits()
    train, held = (part.arrays["inputs"].reshape(-1, 64) for part in (data.train, data.eval))

    def distance(images):
        return np.mean([np.linalg.norm(train - image, axis=1).min() for image in images])

    samples = np.load(run.dir / "eval_ema_samples.npy").reshape(-1, 64).clip(0, 1)
    shuffled = np.random.default_rng(0).permuted(held, axis=0)
    print(real := distance(held), made := distance(samples), chance := distance(shuffled))
    assert made < (real + chance) / 2
    assert samples.std(0).mean() > 0.8 * held.std(0).mean()  # they aren't all one image


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("backend", backends())
def test_it_passes_the_drill(backend, tmp_path):
    verdicts = run_drill([*TINY, f"backend={backend}"], folder=tmp_path, show=print)
    assert {verdict.status for verdict in verdicts} == {"pass"}, verdicts
