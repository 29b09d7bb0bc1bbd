"""Sentences of uneven length, and a model simple enough to train in NumPy too."""

import os
from pathlib import Path

import numpy as np

from trainkeel.stats import Loss, Predictions

WORDS, PAD = 12, 11


def sentence(index):
    rng = np.random.default_rng(index)
    tokens = rng.integers(PAD, size=int(2 ** rng.uniform(0, 5)))
    return {"name": f"satz {index} ü", "tokens": tokens, "score": tokens.mean() / 10}


class Padded:
    """The model tells padding by its token, so any other filler would change the result."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sentence(index)

    def collate(self, examples):
        tokens = np.full((len(examples), max(len(e["tokens"]) for e in examples)), PAD)
        for row, example in zip(tokens, examples, strict=True):
            row[: len(example["tokens"])] = example["tokens"]
        return {
            "words": {"ids": tokens, "name": [example["name"] for example in examples]},
            "score": [example.pop("score") for example in examples],
        }


class Joined(Padded):
    """As a batch of graphs is: all tokens in one array, and for each the number of its row."""

    def collate(self, examples):
        batch = super().collate(examples)
        ids = batch["words"].pop("ids")
        rows, columns = np.nonzero(ids != PAD)
        spare = (0, -len(rows) % 200)
        joined = np.pad(ids[rows, columns], spare, constant_values=PAD), np.pad(rows, spare)
        return batch | {"joined": joined, "count": len(examples)}


class Streamed:
    collate = Padded.collate

    def __init__(self, size):
        self.size, self.at = size, 0

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield sentence(self.at - 1)

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.at = state


def stats(values, batch, arange):
    """A sentence's score is the mean of its words' values."""
    if "joined" in batch:
        ids, rows = batch["joined"]
        real = (rows == arange(len(batch["mask"]))[:, None]) & (ids != PAD)
    else:
        ids = batch["words"]["ids"]
        real = ids != PAD
    predicted = (values[ids] * real).sum(1) / real.sum(1)
    return Loss.of((predicted - batch["score"]) ** 2, batch["mask"]), predicted


def task(setup, framework, shapes=None):
    if framework == "jax":
        import jax.numpy as xp

        from trainkeel.backends.jax import LossTask
    else:
        import torch as xp

        from trainkeel.backends.torch import LossTask

    class Scoring(LossTask):
        def loss(self, model, batch):
            if shapes and os.environ["RANK"] == "0":
                with Path(shapes).open("a") as file:
                    print(batch["words"]["ids"].shape[1], file=file)
            return {"loss": stats(model.values[...], batch, xp.arange)[0]}

        def metrics(self, model, batch):
            loss, predicted = stats(model.values[...], batch, xp.arange)
            return {"loss": loss, "prediction": Predictions(predicted, batch["mask"])}

    return Scoring(setup)


def model(rngs=None):
    if rngs:
        import jax.numpy as jnp
        from flax import nnx

        class Bag(nnx.Module):
            def __init__(self):
                self.values = nnx.Param(jnp.zeros(WORDS))

        return Bag()
    import torch

    bag = torch.nn.Module()
    bag.values = torch.nn.Parameter(torch.zeros(WORDS))
    return bag
