"""Jobs on the pretend device, and what they did there. It runs in test_pretend_device's process."""

import signal
import sys
import traceback
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trainkeel
from tests.harness import ROOT
from tests.rigs import pretend_device
from trainkeel import api
from trainkeel.config.compose import default_conf
from trainkeel.launch.guest import run_as_guest

WATCHED = f"+hooks.watch._target_={__name__}.Watch"


class Watch:
    """Lets an observer see the step, and can stop the job as Slurm would."""

    every, activity, stops = 6, None, False

    def on_start(self, run):
        Watch.activity = run._trainer.activity

    def after_step(self, run):
        if Watch.stops:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def observing():
    """Gives each kind's events, as their step and their details. A wait's is its place."""
    seen = defaultdict(set)

    def observe(kind, detail):
        step = Watch.activity and Watch.activity.step
        seen[kind].add((step, _place() if kind == "wait" else detail))

    Watch.activity = None
    pretend_device.observers.append(observe)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield seen
    finally:
        pretend_device.observers.remove(observe)


def _place():
    """Returns our innermost line, or the function in transformers' forward pass that it reached."""
    library = None
    for frame, line in traceback.walk_stack(sys._getframe()):
        path, function = Path(frame.f_code.co_filename), frame.f_code.co_name
        if path.is_relative_to(ROOT / "src"):
            if library and function != "generate":
                return library
            source = traceback.FrameSummary(str(path), line, function).line
            return f"{path.name}: {source}"
        if "transformers" in path.parts and "utils" not in path.parts:
            library = library or f"transformers: {function}"
    return "elsewhere"


def train(*overrides, stop=False):
    Watch.stops, before = stop, torch.pretend.get_rng_state()
    with observing() as seen, suppress(*[KeyboardInterrupt] * stop):
        trainkeel.train(*overrides, WATCHED)
    if "cluster.device=cpu" not in overrides:  # the caller's generator on the device is put back
        assert torch.equal(torch.pretend.get_rng_state(), before)
    return seen


def command(kind, *overrides):
    """Does what eval.py or `trainkeel predict` does, but in this process."""
    with observing() as seen, api._one_call():
        run_as_guest(api._compose(kind, overrides, default_conf()))
    return seen


class Sounds:
    """A user's own source, whose every batch has another length."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return {"inputs": np.ones(8 + index, np.float32), "label": index % 2}

    def collate(self, examples):
        rows = [torch.from_numpy(example["inputs"]) for example in examples]
        inputs = nn.utils.rnn.pad_sequence(rows, batch_first=True).numpy()
        return {"inputs": inputs, "label": np.array([example["label"] for example in examples])}


class Listener(nn.Conv1d):
    def __init__(self, **_):
        super().__init__(1, 2, 3)

    def forward(self, sounds):
        x = super().forward(sounds[:, None]).mT[:, None]
        return nn.functional.scaled_dot_product_attention(x, x, x).mean((1, 2))


def evaluate_source(source):
    """Returns an expression's value, and how often it waited. `x` is a matrix on the device."""
    names = {"torch": torch, "x": torch.ones(2, 2, device=pretend_device.DEVICE)}
    events = []
    pretend_device.observers.append(lambda kind, _: events.append(kind))
    try:
        with torch.autocast("pretend", torch.bfloat16):
            return str(eval(source, names)), events.count("wait")
    finally:
        pretend_device.observers.pop()
