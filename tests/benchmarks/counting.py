"""Counts what a step of the benchmark's jobs does, in the real trainer and in the bare loop.

    counting.py BACKEND FOLDER MODEL...

The first logging window warms up, the second counts Python's calls, and on torch, a third counts
the dispatched operators. The means for a step go to FOLDER/counts.json.
"""

import importlib
import json
import sys
import threading
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import trainkeel
from benchmarks.bench import Bench
from benchmarks.workloads import WORKLOADS
from trainkeel.base.tree import leaves
from trainkeel.loggers import console
from trainkeel.run import attempts

WINDOWS = 3
counts = None  # of the loop that is running


class Finished(Exception):
    pass


class Counts:
    def __init__(self, backend, window):
        self.backend, self.window, self._mode = backend, window, ExitStack()
        self.calls, self.operators, self.bytes = defaultdict(Counter), Counter(), Counter()

    def note_call(self, frame, event, _):
        if event == "call":
            self.calls[threading.current_thread()][frame.f_code.co_qualname] += 1

    def after_window(self, step):
        sys.setprofile(self.note_call if step == self.window else None)
        self._mode.close()
        if step == 2 * self.window and self.backend == "torch":
            self._mode.enter_context(operator_counter(self))

    def means(self):
        """The reader's thread runs ahead of the loop, so it is counted over all the steps."""
        reader = next((calls for calls in self.calls.values() if "train_batches" in calls), {})
        loop = self.calls[threading.main_thread()]
        counted = {"calls": loop, "operators": self.operators, "bytes": self.bytes}
        means = {kind: divided(found, self.window) for kind, found in counted.items()}
        return means | {"reader": divided(reader, WINDOWS * self.window)}


def divided(found, steps):
    return {name: count / steps for name, count in found.items()}


def operator_counter(counts):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator.namespace == "aten" and not operator.is_view:
                found = [leaf for _, leaf in leaves([args, kwargs, result])]
                counts.operators[str(operator)] += 1
                counts.bytes[str(operator)] += sum(t.nbytes for t in found if torch.is_tensor(t))
            return result

    return Mode()


class Hook:
    def __init__(self):
        self.every = counts.window

    def on_start(self, run):
        threading.setprofile(counts.note_call)

    def after_step(self, run):
        counts.after_window(run.step)


def ours(bench, backend, model):
    more = f"train.steps={WINDOWS * counts.window}", "+hooks.count._target_=__main__.Hook"
    trainkeel.train(*bench.ours(backend, model, *more, "evaluator.max_examples=8")[1:])
    threading.setprofile(None)


def bare(bench, backend, model, weights):
    def mark(kind, step, loss):
        counts.after_window(step)
        if step == WINDOWS * counts.window:
            raise Finished

    peer = importlib.import_module(f"benchmarks.peers.bare_{backend}")
    peer.mark = mark
    with suppress(Finished):
        peer.main(model, str(bench.data(model)), str(weights))


def main(backend, folder, *models):
    global counts
    console.SECONDS_BETWEEN_LINES = attempts.SECONDS_BETWEEN_WRITES = float("inf")  # by the clock
    WORKLOADS["transformer"].model["depth"] = 1  # a block does the same in both loops
    bench, found = Bench(Path(folder), Path(), pairs=1, quick=True), {}
    bench.images = lambda: bench.data("mlp-held")  # drawn ones, in place of Fashion-MNIST
    for model in models:
        counts = Counts(backend, WORKLOADS[model].log_every)
        bench.new_folder = lambda run=Path(folder, f"run-{model}"): run
        ours(bench, backend, model)
        found[model] = {"ours": counts.means()}
        counts = Counts(backend, counts.window)
        bare(bench, backend, model, bench.new_folder() / "model.safetensors")
        found[model]["bare"] = counts.means()
    Path(folder, "counts.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
