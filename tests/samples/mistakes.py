"""What a user gets wrong, or does, in the first hour."""

import json
import signal
import time

import numpy as np

from tests.samples.plain import Softmax
from trainkeel.data import Data


class Task(Softmax):
    def __init__(self, setup, does=None, at=15):
        super().__init__(setup)
        self.does, self.at = does, at
        if self.does == "init":
            raise KeyError("too soon")

    def train_step(self, state, batch, rng, step):
        if step == self.at and self.does == "raise":
            json.loads("{")
        if step == self.at and self.does == "exit":
            raise SystemExit(3)
        if step == self.at and self.does == "hang":
            time.sleep(600)
        if step == self.at and self.does == "break":
            breakpoint()
        if self.does == "memory" and self.setup.microbatches < 2:
            raise MemoryError
        return super().train_step(state, batch, rng)

    def eval_step(self, model, batch):
        if self.does == "eval":
            raise KeyError("in evaluation")
        return super().eval_step(model, batch)


class Interrupt:
    """A hook that presses Ctrl-C, in a job that starts before `at`."""

    changes_training = False

    def __init__(self, at=15, times=1):
        self.at, self.times = at, times

    def after_step(self, run):
        for _ in range(self.times if run.step == self.at else 0):
            signal.raise_signal(signal.SIGINT)


class Source:
    def __init__(self, does):
        self.does = does

    def __len__(self):
        return 2560  # one epoch is 80 steps of 32

    def __getitem__(self, index):
        if index == 7 and self.does == "raise":
            raise LookupError("no such row")
        if index == 7 and self.does == "break":
            breakpoint()
        return {"inputs": np.full(4, index % 3, np.float32), "label": index % 3}


def data(does=None, path=None):
    train, held_out = Source(does), Source(None)
    train.fingerprint = held_out.fingerprint = lambda: "the same"
    return Data(train, held_out, 3)
