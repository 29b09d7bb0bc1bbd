"""Sources for tests of train.slices."""

import numpy as np


class Weighted:
    """Four classes. Examples count unevenly, and a third of them not at all."""

    def __init__(self, size=70, seed=0):
        rng = np.random.default_rng(seed)
        self.labels = rng.integers(4, size=size)
        self.inputs = (rng.normal(size=(size, 12)) + np.eye(12)[self.labels]).astype(np.float32)
        self.weights = (rng.random(size) * (rng.random(size) > 0.33)).astype(np.float32)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {
            "inputs": self.inputs[index],
            "label": self.labels[index],
            "weights": self.weights[index],
        }


class Sentences:
    """Tokens of uneven length, which `collate` pads to the longest that it is given."""

    max_length, length_buckets = 12, (12,)

    def __init__(self, size=70, seed=0):
        rng = np.random.default_rng(seed)
        self.rows = [rng.integers(1, 11, size=rng.integers(3, 14)) for _ in range(size)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def collate(self, rows):
        longest = max(map(len, rows))
        tokens = np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
        weights = (tokens[:, 1:] > 0).astype(np.float32)
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights}


def data(source, classes):
    return (
        *("data=custom", f"data.num_classes={classes}", "+data.eval.size=23", "+data.eval.seed=1"),
        *(f"data.{part}._target_={__name__}.{source}" for part in ("train", "eval")),
    )
