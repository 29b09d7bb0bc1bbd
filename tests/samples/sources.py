import os
import threading
import time

import numpy as np

from trainkeel.stats import Max


def rank():
    return int(os.environ.get("RANK", 0))


class Blobs:
    """Four classes. One rank can be made to record, fail, dawdle or differ in what it reads."""

    def __init__(self, size=200, seed=0, record=None, on_rank=1, fail_at=None, delay=0, odd=False):
        rng = np.random.default_rng(seed)
        self.labels = rng.integers(4, size=size)
        self.inputs = (rng.normal(size=(size, 12)) + np.eye(12)[self.labels]).astype(np.float32)
        self.record, self.special, self.reads = record, rank() == on_rank, 0
        self.fail_at, self.delay, self.odd = fail_at, delay, odd
        if record or fail_at is not None or delay or odd:  # so that start-up samples no examples
            self.fingerprint = lambda: seed

    def __len__(self):
        return len(self.labels)

    def __getitems__(self, indices):
        self.reads += threading.current_thread() is not threading.main_thread()  # after start-up
        if self.record and self.reads:
            with open(f"{self.record}.{rank()}", "a") as file:
                print(*indices, file=file)
        if self.special and self.reads:
            time.sleep(self.delay)
        return [self[index] for index in indices]

    def __getitem__(self, index):
        if self.special and self.fail_at is not None and self.reads > self.fail_at:
            raise OSError("the disk has gone")
        if self.special and self.odd and self.reads > 2:
            return self.inputs[index, :5], self.labels[index]
        return self.inputs[index], self.labels[index]

    def host_stats(self):
        return {"highest_rank": Max(rank())}


def blobs(train=200, held_out=50, **train_arguments):
    return (
        *("data=custom", "data.num_classes=4"),
        *(f"data.{part}._target_=tests.samples.sources.Blobs" for part in ("train", "eval")),
        *(f"+data.train.size={train}", f"+data.eval.size={held_out}", "+data.eval.seed=1"),
        *(f"+data.train.{key}={value}" for key, value in train_arguments.items()),
    )


class Sentences:
    """Token sequences of very uneven length. Half of them count for nothing."""

    def __init__(self, size=64):
        rng = np.random.default_rng(0)
        self.tokens = rng.integers(11, size=(size, 9)).cumsum(1) % 11
        lengths = rng.integers(1, 9, size) * (rng.random(size) < 0.5)
        self.weights = (np.arange(8) < lengths[:, None]).astype(np.float32)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, i):
        tokens = self.tokens[i]
        return {"inputs": tokens[:-1], "targets": tokens[1:], "weights": self.weights[i]}


SENTENCES = (
    *("data=custom", "data.num_classes=11", "task=language_model", "model=transformer"),
    *(f"data.{part}._target_=tests.samples.sources.Sentences" for part in ("train", "eval")),
    *("model.width=16", "model.depth=1", "model.heads=2"),
)
