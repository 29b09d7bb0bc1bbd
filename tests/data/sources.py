"""Sources and streams for train.py to name. All give the examples of `example`."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from trainkeel.data import Data


def example(index):
    inputs = np.random.default_rng(index).normal(size=6) + np.eye(6)[index % 3]
    return {"inputs": inputs.astype(np.float32), "label": index % 3}


class Noisy:
    """Augmented. In a worker it can note its pid, and die, fail or hang at one example."""

    def __init__(self, size=90, pids=None, trouble=None, at=40):
        self.in_worker = os.environ.setdefault("TEST_RANK_PID", str(os.getpid())) != str(
            os.getpid()
        )
        self.size = size + (self.in_worker and trouble == "differ")
        self.trouble, self.at = trouble, at
        if pids and self.in_worker:
            Path(pids, str(os.getpid())).touch()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.in_worker and index == self.at:
            if self.trouble == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.trouble == "fail":
                raise OSError("the disk has gone")
            if self.trouble == "hang":
                time.sleep(1e6)
        return example(index)

    def augment(self, example, rng):
        return example | {"inputs": example["inputs"] + rng.normal(size=6)}


class Counting:
    """A stream. Given a list of sizes, each rank has its own part."""

    def __init__(self, size, rank=None):
        rank = int(os.environ.get("RANK", 0)) if rank is None else rank
        divided = not isinstance(size, int)
        self.first, self.size = (sum(size[:rank]), size[rank]) if divided else (0, size)
        self.given = 0

    def __iter__(self):
        while self.given < self.size:
            self.given += 1
            yield example(self.first + self.given - 1)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def custom(kind, train, held_out):
    """Overrides for two sources of this module, with these sizes."""
    return (
        *("data=custom", "data.num_classes=3"),
        *(f"data.{part}._target_=tests.data.sources.{kind}" for part in ("train", "eval")),
        *(f"+data.train.size={train}", f"+data.eval.size={held_out}"),
    )


def indexed(size):
    return [example(index) for index in range(size)]


def torch_dataset(size):
    import torch

    rows = indexed(size)
    inputs = torch.from_numpy(np.stack([row["inputs"] for row in rows]))
    whole = torch.utils.data.TensorDataset(inputs, torch.tensor([row["label"] for row in rows]))
    return torch.utils.data.Subset(whole, range(size))


def torch_stream(size):
    import torch

    class Iterable(Counting, torch.utils.data.IterableDataset):
        def __len__(self):
            return size

    return Iterable(size)


def grain_dataset(size):
    import grain

    return grain.MapDataset.range(size).map(example)


def grain_source(size):
    import grain

    class Source(grain.sources.RandomAccessDataSource):
        def __len__(self):
            return size

        def __getitem__(self, index):
            return example(index)

    return Source()


def grain_stream(size):
    import grain

    return grain_dataset(size).to_iter_dataset(grain.ReadOptions(2, 8))


def grain_iterator(size):
    return iter(grain_stream(size))


def hugging_face(size):
    import datasets

    rows = [
        {"id": f"no. {i}", "x": r["inputs"], "y": r["label"]} for i, r in enumerate(indexed(size))
    ]
    return datasets.Dataset.from_list(rows).cast_column("y", datasets.ClassLabel(names=[*"abc"]))


def hugging_face_stream(size):
    return hugging_face(size).to_iterable_dataset(num_shards=3)


def pair(kind, train, held_out):
    return Data(globals()[kind](train), globals()[kind](held_out), 3)
