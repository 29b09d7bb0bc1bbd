"""The same documents, two to a row and one to a row, and a model that ignores their bounds."""

import importlib

import numpy as np

from trainkeel.data import Data

LENGTHS, ROW = [3, 9, 7, 5], 12


def data():
    rng = np.random.default_rng(0)
    documents = [rng.integers(1, 50, length + 1) for length in LENGTHS]

    def row(*some):
        parts = [(d[:-1], d[1:], np.ones(len(d) - 1, "f4"), np.arange(len(d) - 1)) for d in some]
        joined = map(np.concatenate, zip(*parts, strict=True))
        keys = "inputs", "targets", "weights", "positions"
        return {key: np.pad(v, (0, ROW - len(v))) for key, v in zip(keys, joined, strict=True)}

    packed = [row(*documents[:2]), row(*documents[2:])]
    return Data(packed, packed, 50, {"alone": [row(document) for document in documents]})


def leaky_on_torch(input_shape, num_classes, **keys):
    return _leaky("torch", "forward")(input_shape, num_classes, **keys)


def leaky_on_jax(input_shape, num_classes, rngs, **keys):
    return _leaky("jax", "__call__")(input_shape, num_classes, rngs=rngs, **keys)


def _leaky(backend, method):
    base = importlib.import_module(f"starter.{backend}.transformer").Transformer

    def call(self, tokens, positions=None):
        return getattr(base, method)(self, tokens)

    return type("Leaky", (base,), {method: call})
