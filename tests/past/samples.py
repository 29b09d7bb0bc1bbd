"""Data with one example that can be spoilt."""

import numpy as np

BAD = 77


class Rows:
    def __init__(self, size=160, spoilt=None):
        rng = np.random.default_rng(size)
        self.labels = rng.integers(3, size=size)
        self.inputs = (1 + rng.random((size, 6)) + np.eye(6)[self.labels]).astype(np.float32)
        if spoilt is not None:
            self.inputs[BAD, 2] = float(spoilt)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]

    def origin(self, index):
        return f"line {index + 1}"

    def fingerprint(self):
        return str(np.nansum(self.inputs))


def rows(**arguments):
    return (
        *("data=custom", "data.num_classes=3", "+data.eval.size=40", "train.batch_size=8"),
        *(f"data.{part}._target_={__name__}.Rows" for part in ("train", "eval")),
        *(f"+data.train.{key}={value}" for key, value in arguments.items()),
    )


def indices_of(step, size=160, batch_size=8):
    from trainkeel.data.batches import Shuffled

    return Shuffled(size, 0).indices((step - 1) * batch_size, step * batch_size).tolist()


def steps_with_the_bad_example(last):
    return [step for step in range(1, last + 1) if BAD in indices_of(step)]
