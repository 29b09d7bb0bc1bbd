"""The interface of a data set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import xxhash

from trainkeel.base.errors import UsageError

Batch = dict[str, Any]  # arrays, perhaps nested; "mask" is 1 for a real example, 0 for padding


class Source(Protocol):
    """Examples by index: `{"inputs": array, "label": int}`, the pair, or any dict of arrays.

    It may also have `__getitems__(indices)`, which gives a list of examples or a dict of stacked
    arrays; `fingerprint()`, a string that changes with the contents; `augment(example, rng)`, for
    training; `collate(examples)`, which makes the batch; `sample_weights`; and `host_stats()`.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


@dataclass
class Data:
    """What a `data` config builds. Each set is a `Source`, or a stream (see docs/sources.md)."""

    train: Any  # or None, for trainkeel predict
    eval: Any  # or None
    num_classes: int | None = None  # for text, the size of the vocabulary
    evals: dict[str, Any] = field(default_factory=dict)  # logged as eval/<name>/...
    class_names: list[str] | None = None
    # Plain data learned from the training set. It is stored with the run, and eval.py passes it
    # back to a builder that has a `derived` argument.
    derived: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if taken := {"train", "eval"} & set(self.evals):
            raise UsageError(f"A further eval set can't be named {taken.pop()}. Rename it.")

    @property
    def eval_sets(self) -> dict[str, Any]:
        return ({} if self.eval is None else {"eval": self.eval}) | self.evals

    @property
    def sets(self) -> dict[str, Any]:
        return ({} if self.train is None else {"train": self.train}) | self.eval_sets

    def map(self, change: Callable[[str, Any], Any]) -> "Data":
        """Returns a copy with `change(name, source)` for each set."""
        sets = {name: change(name, source) for name, source in self.sets.items()}
        return replace(self, train=sets.pop("train", None), eval=sets.pop("eval", None), evals=sets)


@dataclass(frozen=True)
class DataSpec:
    """What models and tasks may know about the data."""

    # Of one example's arrays, by dotted name. A length that varies is `max_length`, or else None.
    shapes: dict[str, tuple[Any, ...]]
    dtypes: dict[str, str]
    num_classes: int | None
    class_names: list[str] | None = None
    label_mean: Any = 0.0  # of the training set's numeric labels, where `Data.derived` has them
    label_std: Any = 1.0
    lengths_vary: bool = False  # from batch to batch, as the source's `collate` pads them

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        return self.shapes.get("inputs")

    def require(self, *keys: str, hint: str) -> None:
        known = {*self.shapes, *(name.partition(".")[0] for name in map(str, self.shapes))}
        if missing := [key for key in keys if key not in known]:
            raise UsageError(
                f"The task needs examples with {' and '.join(missing)}, but these have "
                f"{' and '.join(self.shapes)}. {hint}"
            )


class Wrapper:
    """Stands in for a source, and adds `attributes` to it."""

    def __init__(self, source: Any, **attributes: Any) -> None:
        self._source = source
        vars(self).update(attributes)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        return self._source[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


def identify(source: Any) -> dict[str, Any]:
    fingerprint = str(source.fingerprint()) if hasattr(source, "fingerprint") else None
    return {"examples": len(source), "fingerprint": fingerprint}


def may_draw(source: Any) -> bool:
    """False only for the core's sources, and for one that has `uses_rng = False`.

    A subclass doesn't inherit either, since it may read in its own way.
    """
    while isinstance(source, Wrapper):
        source = source._source
    own = getattr(source, "__dict__", {})
    if "uses_rng" in own or own.keys() & {"augment", "collate"}:
        return own.get("uses_rng", True)
    return vars(kind := type(source)).get("uses_rng", not kind.__module__.startswith("trainkeel."))


class ArraySource:
    """Arrays of equal length, in memory or memory-mapped. A batch is one gather from each."""

    def __init__(self, arrays: Mapping[str, np.ndarray], fingerprint: str | None = None) -> None:
        """Without `fingerprint`, the contents are hashed at each start."""
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) != 1:
            raise UsageError(f"The arrays must have one row an example, but have {lengths} rows.")
        self.arrays = {name: np.asarray(array) for name, array in arrays.items()}
        self._fingerprint = fingerprint

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: array[index] for name, array in self.arrays.items()}

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        rows = np.asarray(indices)
        # `take` is twice as fast as indexing, but would first copy an array that isn't contiguous.
        return {
            name: array.take(rows, 0) if _is_plain(array) else array[rows]
            for name, array in self.arrays.items()
        }

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            digest = xxhash.xxh3_128()
            for name, array in self.arrays.items():
                digest.update(f"{name} {array.dtype} {array.shape}".encode())
                is_plain = array.flags.c_contiguous and array.dtype.kind in "biuf"
                digest.update(array.data if is_plain else array.tobytes())
            self._fingerprint = digest.hexdigest()
        return self._fingerprint


def _is_plain(array: Any) -> bool:
    return type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned
