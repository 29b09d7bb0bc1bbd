"""1,797 handwritten 8 x 8 digits, by E. Alpaydin and C. Kaynak (UCI), from scikit-learn."""

import importlib.util
from pathlib import Path

import numpy as np

from trainkeel.data import ArraySource, Data

EVAL_EXAMPLES = 360


def digits(path: str | None = None) -> Data:
    """`path` is a copy of scikit-learn's digits.csv.gz."""
    rows = np.loadtxt(path or _in_scikit_learn(), delimiter=",", dtype=np.float32)
    # RandomState's stream is frozen, so the split is the same in every NumPy.
    rows = rows[np.random.RandomState(0).permutation(len(rows))]

    def source(part: np.ndarray) -> ArraySource:
        images = part[:, :-1].reshape(-1, 8, 8) / 16
        return ArraySource({"inputs": images, "label": part[:, -1].astype(np.int64)})

    return Data(source(rows[EVAL_EXAMPLES:]), source(rows[:EVAL_EXAMPLES]), num_classes=10)


def _in_scikit_learn() -> Path:
    """Found without importing scikit-learn, which takes longer than the training."""
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin
    return Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
