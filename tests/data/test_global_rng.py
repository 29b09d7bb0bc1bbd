"""Sources that draw from Python's, NumPy's or torch's global generator."""

import random
import threading

import numpy as np
import pytest

from tests.harness import PLAIN, Run, needs_backend, tiny
from tests.samples.sources import Blobs, blobs
from trainkeel.base import chance
from trainkeel.base.faults import Fault
from trainkeel.cluster import Peers
from trainkeel.data import Data
from trainkeel.data.batches import Layout
from trainkeel.data.feed import EvalFeed, TrainFeed
from trainkeel.data.inspection import inspect_data
from trainkeel.data.probing import probed
from trainkeel.data.subset import FirstExamples
from trainkeel.safety.readiness import DataReadiness, NoReadiness


def reseeding(index):
    np.random.seed(random.randrange(2**32))
    return np.random.rand()


NOISES = {
    "python": lambda index: random.random(),
    "numpy": lambda index: np.random.rand(),
    "reseeding": reseeding,
    "not the first": lambda index: random.random() if index else 0.0,
}


class Noisy:
    def __init__(self, noise):
        self.noise, self.threads = noise, set()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        return {"index": index, "noise": np.float32(self.noise(index))}


def examples(ranks_items):
    return [
        pair
        for parts in zip(*ranks_items, strict=True)
        for batch, *_ in parts
        for *pair, real in zip(batch["index"], batch["noise"], batch["mask"], strict=True)
        if real
    ]


def trained(source, ranks=1, start=0, seed=0):
    layouts = (Layout(4, rank, ranks) for rank in range(ranks))
    feeds = (TrainFeed(Data(source, None), own, seed, Peers(), 4 * start) for own in layouts)
    return examples(feed.items(range(start + 1, 7)) for feed in feeds)


@pytest.mark.parametrize("noise", NOISES)
def test_an_example_follows_from_the_seed_the_epoch_and_its_index(noise, caplog):
    before = chance.states()
    source = probed(Noisy(NOISES[noise]), False, "train")
    inspect_data(Data(source, source))
    whole = trained(source)
    assert trained(source, ranks=3, start=2) == whole[8:]
    values = [value for index, value in whole + trained(source, seed=1) if index]
    assert len(set(values)) == len(values) == 44
    first, second = (examples([EvalFeed(source, Layout(n), None, None).items()]) for n in (5, 3))
    assert first == second and len({value for _, value in first}) == 12
    assert len({value for _, value in trained(FirstExamples(source, 4))}) == 4
    assert not chance.drawn_since(before) and not caplog.text


@pytest.mark.parametrize("readiness", [DataReadiness, NoReadiness])
@pytest.mark.parametrize(("noise", "ahead"), [(NOISES["numpy"], False), (float, True)])
def test_only_a_source_that_draws_is_kept_from_reading_ahead(readiness, noise, ahead):
    source = probed(Noisy(noise), False)
    source.threads.clear()
    items = readiness(Peers()).watch(EvalFeed(source, Layout(5), None, None).items())
    assert [item.position for item in items] == [5, 10, 12]
    assert (source.threads == {threading.current_thread()}) != ahead


class Jittered(Blobs):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs * random.uniform(0.5, 1.5) + np.random.normal(size=12), label


def transformed(size, seed=0):
    """As with torchvision: random_split, and a transform that draws from torch."""
    import torch

    class Flipped(torch.utils.data.Dataset):
        source = Jittered(size + 10, seed)

        def __len__(self):
            return len(self.source)

        def __getitem__(self, index):
            inputs, label = self.source[index]
            inputs = torch.from_numpy(inputs).float()
            return inputs.flip(0) if torch.rand(1) < 0.2 else inputs, label

    return torch.utils.data.random_split(Flipped(), [size, 10])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "source", "processes"),
    [
        ("plain", "Jittered", 2),
        pytest.param("torch", "transformed", 1, marks=needs_backend("torch")),
        pytest.param(
            "jax",
            "transformed",
            2,
            marks=[needs_backend("torch"), needs_backend("jax"), pytest.mark.exhaustive],
        ),
    ],
)
def test_a_run_resumes_exactly_with_or_without_workers(backend, source, processes, tmp_path):
    targets = (f"data.{part}._target_={__name__}.{source}" for part in ("train", "eval"))
    job = (*tiny(backend), *blobs(), *targets, f"cluster.processes={processes}")
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    assert "resume won't be exact" not in whole.train().output
    run.train("data.workers=1", code=75, fault=Fault("SIGTERM", "step", 23))
    run.train()
    run.assert_equals(whole)


class SeldomJittered(Blobs):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + np.float32(np.random.rand() if index == 7 else 0), label


@pytest.mark.slow
@pytest.mark.exhaustive
def test_workers_make_exact_a_draw_that_the_start_does_not_see(tmp_path):
    source = SeldomJittered()
    assert probed(source, False, "train") is source
    job = (*PLAIN, *blobs(), f"data.train._target_={__name__}.SeldomJittered")
    one, two = Run(tmp_path / "one", *job), Run(tmp_path / "two", *job)
    one.train("data.workers=1"), two.train("data.workers=2")
    two.assert_equals(one)
