"""Sources and streams that draw random numbers, and streams whose state lacks something."""

import functools
import itertools
import random
import time

import numpy as np
import pytest

from tests.harness import Run, needs_backend, tiny
from tests.samples.sources import Blobs, blobs
from trainkeel.base import wire
from trainkeel.base.faults import Fault
from trainkeel.base.rng import drawn_since, rng_states
from trainkeel.cluster import Peers
from trainkeel.data import ArraySource, Data
from trainkeel.data.batches import Layout
from trainkeel.data.feed import EvalFeed, TrainFeed
from trainkeel.data.inspection import probed
from trainkeel.data.opening import FirstExamples
from trainkeel.data.stream import Stream
from trainkeel.safety.readiness import DataReadiness, NoReadiness

SHARED = np.random.default_rng()


def reseeding():
    np.random.seed(random.randrange(2**32))
    return np.random.rand()


def from_torch(own):
    torch = pytest.importorskip("torch")
    held = {"transforms": [torch.Generator() if own else None]}
    return lambda: torch.rand(1, generator=held["transforms"][0]).item()


class Lazy:
    def __call__(self):
        self.rng = getattr(self, "rng", None) or np.random.default_rng()
        return self.rng.random()


class OnItsClass:
    rng = random.Random()

    def __call__(self):
        return self.rng.random()


# Each makes a function that draws one number.
NOISES = {
    "python": lambda: random.random,
    "numpy": lambda: np.random.rand,
    "torch": lambda: from_torch(own=False),
    "reseeding": lambda: reseeding,
    "own numpy": lambda: np.random.default_rng().random,
    "own legacy": lambda: functools.partial(np.random.RandomState().normal, 0),
    "own python": lambda: random.Random().random,
    "own torch": lambda: from_torch(own=True),
    "of a module": lambda: lambda: sum(SHARED.random() for _ in "a"),
    "of a class": OnItsClass,
    "made late": Lazy,
}


class Noisy:
    def __init__(self, noise, only=None):
        self.noise, self.only, self.reads = noise, only, 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.reads += 1
        return {"noise": np.float32(self.noise() if self.only in (None, index) else 0)}


def examples(ranks_items):
    return [
        pair
        for items in zip(*ranks_items, strict=True)
        for item in items
        for *pair, real in zip(item.index, item.batch["noise"], item.batch["mask"], strict=True)
        if real
    ]


def trained(source, ranks=1, start=0, seed=0):
    layouts = (Layout(8, rank, ranks) for rank in range(ranks))
    feeds = (TrainFeed(Data(source, None), own, seed, Peers(), 8 * start) for own in layouts)
    return examples(feed.items(range(start + 1, 10)) for feed in feeds)


@pytest.mark.parametrize("noise", NOISES)
def test_an_example_follows_from_the_seed_the_epoch_and_its_index(noise):
    def source(name="train", label=None):
        return probed(Noisy(NOISES[noise]()), False, name, label)

    first, before = source(), rng_states()
    whole = trained(first)
    assert trained(source(), ranks=3, start=2) == whole[16:]
    assert len({value for _, value in whole + trained(first, seed=1)}) == 144
    a, b = (examples([EvalFeed(source("eval"), Layout(n), None, None).items()]) for n in (5, 3))
    assert a == b and len({value for _, value in a}) == 24
    assert len({value for _, value in trained(FirstExamples(source(), 4))}) == 4
    assert not drawn_since(before)
    if noise.startswith("own"):  # the seeds in its config count
        assert trained(source(label=[("train.seed", 1)])) != whole


@pytest.mark.parametrize("noise", ["python", "numpy", "torch", "own numpy"])
def test_so_does_the_only_example_that_draws(noise):
    for only in range(0, 24, 5):
        whole, later = (probed(Noisy(NOISES[noise](), only), False, "train") for _ in "ab")
        whole = trained(whole)
        random.random(), np.random.rand()
        assert trained(later, ranks=2, start=4) == whole[32:]
        assert len({value for _, value in whole}) == 4  # 0, and one for each epoch


class Declared(Noisy):
    uses_rng = False


class Inheriting(Declared):
    pass


@pytest.mark.parametrize("readiness", [DataReadiness, NoReadiness])
@pytest.mark.parametrize(("kind", "ahead"), [(Noisy, 0), (Declared, 1), (Inheriting, 0)])
def test_a_source_that_may_draw_is_never_read_beside_a_step(readiness, kind, ahead):
    source = kind(float)
    feed = EvalFeed(probed(source, False), Layout(5), None, None)
    source.reads, reads = 0, []
    for _ in readiness(Peers()).watch(feed.items()):
        while ahead and source.reads < 24:
            time.sleep(0.001)
        time.sleep(0.005)
        reads.append(source.reads)
    assert reads == ([24] * 5 if ahead else [5, 10, 15, 20, 24])


def test_arrays_are_read_as_they_are():
    source = ArraySource({"noise": np.zeros(3)})
    assert probed(source, False) is source


class Numbers:
    """A stream whose state is only its count."""

    def __init__(self, noise=float):
        self.noise, self.given, self.reads = noise, 0, 0

    def __iter__(self):
        while True:
            self.given, self.reads = self.given + 1, self.reads + 1
            yield {"noise": np.float32(self.given + self.noise())}

    def state_dict(self):
        return self.given

    def load_state_dict(self, state):
        self.given = state


class Collating(Numbers):
    def collate(self, examples):
        return {"noise": np.float32([example["noise"] + self.noise() for example in examples])}


class Lagging(Numbers):
    def __iter__(self):
        while True:
            yield {"noise": np.float32(self.given)}
            self.given += 1


class Buffered(Numbers):
    def __iter__(self):
        examples = super().__iter__()
        buffer = [next(examples) for _ in range(5)]
        for example in examples:
            random.shuffle(buffer)
            yield buffer.pop()
            buffer.append(example)


class SeldomLocal(Numbers):
    def __iter__(self):
        rng = np.random.default_rng(0)
        return ({"noise": e["noise"] + (rng.random() < 0.05)} for e in super().__iter__())


def shuffled_by_hugging_face():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"noise": range(400)})
    return rows.to_iterable_dataset(num_shards=2).shuffle(seed=3, buffer_size=16)


def stream_feed(source, saved=0, size=10):
    return TrainFeed(Data(Stream(source, "train", Peers()), None), Layout(size), 0, Peers(), saved)


def resumed(feed, source, stop, size=10):
    """A new feed at the position of the old one's item `stop`, and the old one's later examples."""
    items = list(feed.items(range(30)))
    feed.position = items[stop - 1].position
    saved = wire.decode(wire.encode(feed.position_to_save()))
    random.random(), np.random.rand()
    return stream_feed(source, saved, size), examples([items[stop:]])


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr("trainkeel.data.stream.STATE_EVERY", 64)


@pytest.mark.parametrize("kind", [Numbers, Collating])
@pytest.mark.parametrize("noise", [name for name in NOISES if name != "made late"])
def test_a_stream_that_draws_seeks_to_its_place(kind, noise, short_spans):
    feed, expected = resumed(stream_feed(kind(NOISES[noise]())), new := kind(NOISES[noise]()), 25)
    new.reads = 0
    assert examples([feed.items(range(5))]) == expected and not feed.mismatch
    assert new.reads == 300 - 128 and len({value % 1 for _, value in expected}) > 40


@pytest.mark.parametrize("make", [Lagging, Buffered, SeldomLocal, shuffled_by_hugging_face])
@pytest.mark.parametrize("stop", [3, 20])
def test_a_stream_whose_state_lacks_something_is_read_again(make, stop, short_spans):
    feed, expected = resumed(stream_feed(make()), make(), stop, size=5)
    assert examples([feed.items(range(60 - 2 * stop))]) == expected and not feed.mismatch


def test_a_stream_that_cannot_come_back_says_so(short_spans):
    def make():
        count = itertools.count(1)  # only one example in 50 differs, and none of the next batch
        return Numbers(lambda: 0 if next(count) % 50 else np.random.default_rng().random())

    feed, _ = resumed(stream_feed(make()), make(), 20)
    assert next(feed.items(range(1))).index[0] == 200 and "no seed" in feed.mismatch


def test_a_released_position_is_the_streams_own_state():
    feed = stream_feed(Numbers(), [(70, wire.encode(70))])
    assert examples([feed.items(range(1))])[0] == [70, 71] and not feed.mismatch


class Jittered(Blobs):
    """It has a generator of its own, and draws from the global ones for a few examples."""

    def __init__(self, size, seed=0):
        super().__init__(size, seed)
        self.rng = np.random.default_rng()

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        if index % 50 == 7:
            inputs = inputs * random.uniform(0.5, 1.5) + np.random.normal(size=12)
        return inputs + self.rng.normal(size=12), label


def transformed(size, seed=0):
    """As with torchvision: random_split, and a transform that draws from torch."""
    import torch

    class Flipped(torch.utils.data.Dataset):
        source = Blobs(size + 10, seed)

        def __len__(self):
            return len(self.source)

        def __getitem__(self, index):
            inputs, label = self.source[index]
            inputs = torch.from_numpy(inputs)
            return inputs + torch.randn(12) if index % 50 == 7 else inputs, label

    return torch.utils.data.random_split(Flipped(), [size, 10])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "source"),
    [("plain", "Jittered"), pytest.param("torch", "transformed", marks=needs_backend("torch"))],
)
def test_a_run_resumes_exactly_with_or_without_workers(backend, source, tmp_path):
    targets = (f"data.{part}._target_={__name__}.{source}" for part in ("train", "eval"))
    job = (*tiny(backend), *blobs(), *targets)
    whole, run = Run(tmp_path / "whole", *job), Run(tmp_path / "run", *job)
    whole.train()
    run.train("data.workers=1", code=75, fault=Fault("SIGTERM", "step", 23))
    run.train()
    run.assert_equals(whole)
