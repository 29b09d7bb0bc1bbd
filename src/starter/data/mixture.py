"""`data=mixture`: several data sets at once, each with its share of the examples."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import xxhash

from trainkeel import UsageError
from trainkeel.base import wire
from trainkeel.config.build import build
from trainkeel.data import Data
from trainkeel.data.batches import identify_weights, training_order
from trainkeel.data.inspection import adapt, is_stream
from trainkeel.data.readers.sets import DECISIONS, Division, leaked_file, recording_divisions
from trainkeel.data.reading import augments
from trainkeel.data.source import identify, may_draw

log = logging.getLogger(__name__)

_BLOCK = 4096  # positions of the pooled eval set that are worked out at a time


def mixture(
    sources: dict[str, Any],
    derived: dict[str, Any] | None = None,
    previous: dict[str, Any] | None = None,
    final_sets: Sequence[str] = (),
) -> Data:
    """`final_sets` is evaluator.final_sets. Those have no part in the pooled eval set."""
    if "eval" in final_sets:
        raise UsageError(
            "A mixture's eval set pools its sources' own, so it can't be kept for the end. Name "
            "sources in evaluator.final_sets instead."
        )
    weights = {name: _weight(name, node) for name, node in sources.items()}
    if not any(weights.values()):
        raise UsageError(
            "data.sources needs a source with a weight above 0, as in: +data@data.sources.web="
            "tokens data.sources.web.path=web/ +data.sources.web.weight=3"
        )
    learnt, before = ((stored or {}).get("sources", {}) for stored in (derived, previous))
    parts: dict[str, Data] = {}
    divisions: dict[str, list[Division]] = {}
    coding: dict[str, Any] = {}  # the first table's categories and scales, which all tables use
    for name, node in sources.items():
        # A source that has been renamed is known by its files, and keeps its split.
        origin = wire.digest([node["_target_"], node.get("path")])
        alike = (stored for stored in before.values() if stored.get("origin") == origin)
        earlier = before.get(name, next(alike, None))
        own = learnt.get(name) or (coding if earlier is None else None) or None
        final = [s.removeprefix(f"{name}_") for s in final_sets if s.startswith(f"{name}_")]
        with recording_divisions() as divisions[name]:
            part = _open(name, node, derived=own, previous=earlier, final_sets=final)
        parts[name] = part
        if "split" in part.derived and "released" not in part.derived:
            part.derived.setdefault("origin", origin)
        if not coding and "columns" in part.derived:
            coding = {key: value for key, value in part.derived.items() if key not in DECISIONS}
    _check_alike(parts)
    if derived is None:  # eval.py may score any file
        _check_held_out(divisions, weights)
    for name, part in parts.items():
        share = weights[name] / sum(weights.values())
        log.info(f"{name} has {len(part.train):,} examples, and makes up {share:.3%} of training.")
    # A model takes its shape from the first example, so one of full length comes first.
    names = sorted(filter(weights.get, parts), key=lambda n: hasattr(parts[n].train, "collate"))
    trained = {name: parts[name].train for name in names}
    evals = _eval_sets(parts)
    pooled = {n: p.eval for n, p in parts.items() if p.eval is not None and n not in final_sets}
    first = next(iter(parts.values()))
    label_scale = {key: value for key, value in first.derived.items() if key.startswith("label_")}
    gone = {name: stored for name, stored in before.items() if "origin" in stored}  # may come back
    return Data(
        Weighted(trained, [weights[name] for name in trained]),
        Pooled(pooled) if pooled else None,
        first.num_classes,
        evals,
        first.class_names,
        {"sources": gone | {name: part.derived for name, part in parts.items()}} | label_scale,
    )


def take_turns(weights: Sequence[float], start: int, stop: int) -> list[tuple[np.ndarray, int]]:
    """For each source: which of these positions it takes, from 0, and how many it took before.

    The first source takes a position whenever its share of all so far passes a whole number, and
    the others divide the rest in the same way. So any stretch is in proportion, and can be found
    at once.
    """
    left, turns = np.arange(stop - start), []
    for top, bottom in _shares(tuple(weights)):
        before, carried = divmod(start * top, bottom)
        takes = np.diff((carried + top * np.arange(len(left) + 1)) // bottom) > 0
        turns.append((left[takes], before))
        left, start = left[~takes], start - before
    return turns


@functools.lru_cache(16)
def _shares(weights: tuple[float, ...]) -> list[tuple[int, int]]:
    """Returns each weight's share of itself and those after it, as a ratio."""
    exact = [Fraction(weight) for weight in weights]
    shares = (weight / sum(exact[number:]) for number, weight in enumerate(exact))
    return [share.limit_denominator(2**40).as_integer_ratio() for share in shares]


class Example(dict):
    """It remembers where it came from, for `augment`."""

    source: Any
    original: Any


class Joined:
    """Sources end to end."""

    def __init__(self, sources: dict[str, Any]) -> None:
        self.names, self.sources = list(sources), list(sources.values())
        self.starts = np.cumsum([0, *map(len, self.sources)])
        self.uses_rng = any(map(may_draw, self.sources))
        self.has_positions = any(getattr(source, "has_positions", False) for source in self.sources)
        collating = [source for source in self.sources if hasattr(source, "collate")]
        if collating:
            self.collate = collating[0].collate
            self.max_length = _longest(collating[0])
            if hasattr(collating[0], "length_buckets"):
                self.length_buckets = collating[0].length_buckets

    def __len__(self) -> int:
        return int(self.starts[-1])

    def example(self, number: int, index: int) -> Any:
        """Beside sources that keep documents apart, another source's row is one document."""
        example = self.sources[number][index]
        if self.has_positions and "positions" not in example:
            return example | {"positions": np.arange(len(example["inputs"]), dtype=np.int32)}
        return example

    def fingerprint(self) -> str:
        return wire.digest([self.names, [identify(source) for source in self.sources]])


class Pooled(Joined):
    """Each example once. The sources take turns, so that the first examples stand for all."""

    _located: tuple[int, Any] = (-1, None)  # the last block, and its (source, index) pairs

    def __getitem__(self, index: int) -> Any:
        block, offset = divmod(range(len(self))[index], _BLOCK)
        if (located := self._located)[0] != block:
            start, places = block * _BLOCK, np.empty((_BLOCK, 2), np.int64)
            turns = take_turns(np.diff(self.starts).tolist(), start, start + _BLOCK)
            for number, (taken, before) in enumerate(turns):
                places[taken, 0], places[taken, 1] = number, before + np.arange(len(taken))
            located = self._located = block, places.tolist()
        return self.example(*located[1][offset])


class Weighted(Joined):
    def __init__(self, sources: dict[str, Any], weights: list[float]) -> None:
        super().__init__(sources)
        self.weights = weights
        if any(map(augments, self.sources)):
            self.augment: Callable[..., Any] = _augment

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        number = np.searchsorted(self.starts, index, side="right") - 1
        original = self.example(int(number), index - int(self.starts[number]))
        if not hasattr(self, "augment"):
            return original
        is_pair = isinstance(original, tuple | list)
        example = Example({"inputs": original[0], "label": original[1]} if is_pair else original)
        example.source, example.original = self.sources[number], original
        return example

    def fingerprint(self) -> str:
        weights = [identify_weights(source) for source in self.sources]
        whole = super().fingerprint()
        return wire.digest([whole, weights]) if any(weights) else whole

    def training_order(self, seed: int) -> "Order":
        return Order(self, seed)


class Order:
    """Each source goes through epochs of its own, so none repeats an example before its others."""

    length = 1  # an example may come again at any time, so each position has its own random numbers

    def __init__(self, mixed: Weighted, seed: int) -> None:
        self._mixed = mixed
        self._orders = [
            training_order(source, xxhash.xxh3_64_intdigest(name.encode(), seed))
            for name, source in zip(mixed.names, mixed.sources, strict=True)
        ]

    def indices(self, start: int, stop: int) -> np.ndarray:
        indices = np.empty(stop - start, np.int64)
        for number, (taken, before) in enumerate(take_turns(self._mixed.weights, start, stop)):
            own = self._orders[number].indices(before, before + len(taken))
            indices[taken] = self._mixed.starts[number] + own
        return indices


def _augment(example: Example, rng: np.random.Generator) -> Any:
    if not augments(example.source):
        return example.original
    return example.source.augment(example.original, rng)


def _longest(source: Any) -> int | None:
    """Returns the most tokens in an example, where that is known."""
    if hasattr(source, "collate"):
        return getattr(source, "max_length", None)
    example = source[0]
    has_tokens = isinstance(example, dict) and np.ndim(example.get("targets", 0)) == 1
    return len(example["targets"]) if has_tokens else None


def _weight(name: str, node: Any) -> float:
    key = f"data.sources.{name}"
    if not (isinstance(node, dict) and "_target_" in node):
        raise UsageError(f"{key} must be a data config. Add one, as in +data@{key}=tokens")
    weight = node.get("weight")
    if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
        raise UsageError(f"{key} needs a weight of 0 or more, as in +{key}.weight=1")
    return weight


def _open(name: str, node: dict[str, Any], **offered: Any) -> Data:
    key, shared = f"data.sources.{name}", ("workers", "keep_dtypes")
    for own in filter(node.get, shared):
        raise UsageError(f"{key}.{own} can't be set for one source. Set data.{own}.")
    node = {k: v for k, v in node.items() if k not in ("weight", *shared)}
    try:
        data = adapt(build(key, node, **offered))
    except UsageError as error:
        raise UsageError(f"In {key}: {error}") from None
    for part, source in data.sets.items():
        if is_stream(source) or not len(source):
            raise UsageError(f"The {part} set of {key} needs __len__, __getitem__ and examples.")
    return data


def _eval_sets(parts: dict[str, Data]) -> dict[str, Any]:
    """Returns each source's eval set under its name, and its further ones as NAME_SET."""
    evals = {name: part.eval for name, part in parts.items() if part.eval is not None}
    for name, part in parts.items():
        for own, source in part.evals.items():
            if f"{name}_{own}" in evals:
                raise UsageError(
                    f"Two eval sets would be logged as eval/{name}_{own}/, one of them the {own} "
                    f"set of data.sources.{name}. Rename that source."
                )
            evals[f"{name}_{own}"] = source
    return evals


def _check_held_out(divisions: dict[str, list[Division]], weights: dict[str, float]) -> None:
    named = [(name, division) for name, found in divisions.items() for division in found]
    for (trainer, trained), (holder, held) in itertools.product(named, named):
        is_compared = weights[trainer] and (trainer != holder or trained is held)
        if is_compared and (file := leaked_file(trained, held)):
            raise UsageError(
                f"data.sources.{trainer} would train on {file}, which data.sources.{holder} holds "
                "out, wholly or in part. Give each path and eval_path files of its own."
            )


def _check_alike(parts: dict[str, Data]) -> None:
    """The same number must mean the same token or class in every source."""
    properties: dict[str, Callable[[Data], Any]] = {
        "tokenizers": lambda data: data.derived.get("tokenizer"),
        "numbers of classes or tokens (vocab_size)": lambda data: data.num_classes,
        "lengths (seq_len)": lambda data: _longest(data.train),
        "class names": lambda data: data.class_names,
        "collate functions": lambda data: getattr(
            getattr(data.train, "collate", None), "__qualname__", None
        ),
    }
    for what, read in properties.items():
        known = [(name, read(data)) for name, data in parts.items() if read(data) is not None]
        for name, value in known:
            if value != known[0][1]:
                raise UsageError(
                    f"The sources {known[0][0]} and {name} have different {what}: "
                    f"{known[0][1]!s:.80} and {value!s:.80}. Give them the same."
                )
