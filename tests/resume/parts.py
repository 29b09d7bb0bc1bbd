"""Tasks, hooks and sources as a stranger would write them. No framework is imported here."""

import collections
import dataclasses
import os
import random
import signal

import numpy as np

from tests.samples.plain import Softmax
from tests.samples.sources import Blobs
from trainkeel.data.source import ArraySource, Data
from trainkeel.stats import Max

OUTSIDE = {"steps": 0, "reads": 0}  # no checkpoint can see a global variable


def scaled(batch, factor):
    return batch | {"inputs": batch["inputs"] * factor}


class CountsInAGlobal(Softmax):
    def train_step(self, state, batch, rng):
        OUTSIDE["steps"] += 1
        return super().train_step(state, scaled(batch, 1 + OUTSIDE["steps"] / 50), rng)


class MomentumInAGlobal(Softmax):
    """Its next step has the same loss, and another update."""

    def train_step(self, state, batch, rng):
        kept = OUTSIDE.get("momentum", 0 * state["momentum"])
        state, stats = super().train_step(state | {"momentum": kept}, batch, rng)
        OUTSIDE["momentum"] = state["momentum"]
        return state, stats


class Drifting(Blobs):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + np.float32(os.environ.get("DRIFT", 0)), label


class Largest(Max):
    """A checkpoint within a logging window names this class."""


@dataclasses.dataclass(slots=True)
class Annealer:
    value: float = 1.0


class KeepsAttributes(Softmax):
    warmed_up = False  # on the class, until a step sets it

    def __init__(self, setup):
        super().__init__(setup)
        self.calls, self.annealer, self.mode = 0, Annealer(), "a"
        self.python, self.numpy = random.Random(3), np.random.default_rng(int(os.environ["RANK"]))
        self.same_generator = self.numpy
        self.recent, self.counts = collections.deque(maxlen=3), collections.Counter()
        self.mean, self.made_later = np.zeros(1), {}
        self.lengths = collections.defaultdict(lambda: 1)

    def train_step(self, state, batch, rng):
        self.calls += 1
        self.annealer.value *= 0.99
        self.mode = "b" if self.mode == "a" else "a"
        self.warmed_up = self.warmed_up or self.calls > 20
        self.recent.append(self.python.random() + self.same_generator.random())
        self.counts[self.mode] += 1
        self.mean += batch["inputs"].mean() / 100
        self.made_later.setdefault(self.mode, Annealer()).value *= 0.9
        self.lengths[self.calls // 8] += 1
        parts = [
            self.annealer.value,
            self.made_later[self.mode].value,
            self.lengths[self.calls // 8] / 9,
            sum(self.recent),
            self.counts["a"] / 9,
            self.mean[0],
        ]
        factor = 1 + (sum(parts) + self.warmed_up + self.numpy.random()) / 20
        return super().train_step(state, scaled(batch, factor), rng)


class CountsEvaluations(KeepsAttributes):
    def eval_step(self, model, batch):
        self.calls += 1
        return super().eval_step(model, batch)


class Counter:
    """It has no state_dict, resets itself in on_start, and holds something that can't be saved."""

    every = 3
    is_open = False

    def on_start(self, run):
        self.total = 0
        if not self.is_open:
            self.file, self.is_open = open(os.devnull, "w"), True  # noqa: SIM115

    def after_step(self, run):
        self.total += run.step
        print(self.total, file=self.file)
        run.log({"total": self.total})


class DropsOnce:
    """It holds a path, which can't be saved, and a header, which mustn't be."""

    def __init__(self, token):
        self.token, self.dropped = token, False

    def on_start(self, run):
        self.note, self.header = run.path / "note.txt", {"Authorization": f"Bearer {self.token}"}

    def after_step(self, run):
        if run.step > 5 and not self.dropped:
            run.lr_scale, self.dropped = run.lr_scale / 2, True


class KeepsTheFirstStep:
    def __init__(self):
        self.first = None

    def after_step(self, run):
        self.first = self.first or run.step
        run.log({"first": self.first})


def same_test_set():
    inputs = np.random.default_rng(0).normal(size=(64, 12)).astype(np.float32)
    source = ArraySource({"inputs": inputs, "label": inputs[:, :3].argmax(1)})
    return Data(source, source, 3, {"test": source})


class Lazy(Softmax):
    def __init__(self, setup, factor=1.0):
        super().__init__(setup)
        self.factor, self.factors = factor, None

    def train_step(self, state, batch, rng):
        self.setup.lr_scale()
        self.factors = np.full(12, self.factor) if self.factors is None else self.factors
        state, stats = super().train_step(state, scaled(batch, self.factors), rng)
        return state, stats | {"factor": Largest(self.factors[0])}


class SetsBeta:
    every = 5

    def after_step(self, run):
        run.task.beta = 1.0 + run.step // 10
        run.task.unread = run.step


class StoppedHalfway:
    """It changes the run, and then the job is stopped in its evaluation."""

    def after_evaluation(self, run, metrics):
        run.state["momentum"] = run.state["momentum"] / 2
        if "STOP" in os.environ:
            signal.raise_signal(signal.SIGTERM)
        run.evaluate("again", run.weights)


class LogsScore:
    def after_evaluation(self, run, metrics):
        run.log({"eval/score": -abs(run.step - 20)})


class Shuffled:
    """A stream with a generator in its state."""

    def __init__(self):
        self.source, self.rng = Blobs(), np.random.default_rng(0)

    def __iter__(self):
        while True:
            yield self.source[int(self.rng.integers(len(self.source)))]

    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


class Augmented(Blobs):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + np.random.normal(size=12).astype(np.float32) / 10, label
