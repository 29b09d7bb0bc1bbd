"""The workloads' data, as folders of .npy files that every contender can read."""

import gzip
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.workloads import WORKLOADS
from trainkeel.data.batches import Shuffled

IDX_FILES = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
BATCHES_IN_ORDER = 4096  # after which a peer starts on them again


def find_idx(folder: Path) -> list[Path]:
    """Those of IDX_FILES that are there, gzipped or not."""
    return [path for name in IDX_FILES for path in sorted(folder.glob(f"{name}*"))[:1]]


def write_images(folder: Path, source: Path, train: int, held_out: int) -> None:
    """Fashion-MNIST's training set, repeated or cut to these numbers of examples."""
    images, labels = (
        np.frombuffer(
            gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes(), "u1"
        )
        for p in find_idx(source)
    )
    images, labels = images[16:].reshape(-1, 28, 28), labels[8:].astype(np.int32)
    for split, count in {"train": train, "eval": held_out}.items():
        rows = np.arange(count) % len(labels)
        _write(folder, split, images[rows], labels[rows])
    _write_order(folder, train, WORKLOADS["mlp"].batch_size)


def write_text(folder: Path) -> None:
    """The bytes of Python's built-in help topics, in windows."""
    work = WORKLOADS["transformer"]
    text, width = np.frombuffer("".join(topics.values()).encode(), "u1"), work.input_shape[0] + 1
    windows = text[: len(text) // width * width].reshape(-1, width).astype(np.int32)
    _write(folder, "train", windows[:, :-1], windows[:, 1:])
    _write_order(folder, len(windows), work.batch_size)


def write_drawn_images(folder: Path) -> None:
    """As many as Fashion-MNIST has, for a machine without it. Wrong labels keep the loss up."""
    rng, work, count = np.random.default_rng(0), WORKLOADS["mlp-held"], 60_000
    classes = rng.integers(work.num_classes, size=count, dtype=np.int32)
    patterns = rng.integers(32, size=(work.num_classes, *work.input_shape), dtype=np.uint8)
    images = patterns[classes] + rng.integers(64, size=(count, *work.input_shape), dtype=np.uint8)
    labels = np.where(rng.random(count) < 0.3, rng.permutation(classes), classes)
    _write(folder, "train", images, labels)
    _write(folder, "eval", images[:1000], labels[:1000])
    _write_order(folder, count, work.batch_size)


def write_tokens(folder: Path, name: str) -> None:
    """Drawn as often as words are, since an embedding's gradient is slower where they repeat."""
    work, count = WORKLOADS[name], 4096
    length, odds = work.input_shape[0], 1 / np.arange(1, work.num_classes + 1)
    tokens = np.random.default_rng(0).choice(len(odds), count * length + 1, p=odds / odds.sum())
    _write(folder, "train", *(t.reshape(count, -1).astype("i4") for t in (tokens[:-1], tokens[1:])))
    _write_order(folder, count, work.batch_size)
    (folder / "shards").mkdir()
    np.save(folder / "shards" / "train.npy", tokens.astype(np.uint16))
    np.save(folder / "shards" / "val.npy", tokens[: 16 * length + 1].astype(np.uint16))


def _write(folder: Path, split: str, inputs: np.ndarray, labels: np.ndarray) -> None:
    folder.mkdir(exist_ok=True)
    np.save(folder / f"{split}_inputs.npy", inputs)
    np.save(folder / f"{split}_labels.npy", labels)


def _write_order(folder: Path, examples: int, batch_size: int) -> None:
    order = Shuffled(examples, seed=0).indices(0, BATCHES_IN_ORDER * batch_size)
    np.save(folder / "order.npy", order.reshape(-1, batch_size))
