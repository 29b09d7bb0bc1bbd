"""`data=tokens`: text that is already tokens, in memory-mapped shards."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from pydantic import PositiveInt

from starter.data.shards import LARGEST_VOCABULARY, Shard, open_shard, sample, vocab_size_in_meta
from trainkeel import UsageError
from trainkeel.data import Batch, Data, fingerprint_files
from trainkeel.data.readers.sets import decisions, file_sets, hold_out_end
from trainkeel.data.readers.text import Tokenizer

log = logging.getLogger(__name__)

MOST_BYTES_READ = 2**31  # to find the vocabulary's size


def tokens(
    path: str | list[str],
    eval_path: str | list[str] | None = None,
    eval_fraction: float = 0.1,
    seq_len: PositiveInt = 128,
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None,
    vocab_size: PositiveInt | None = None,
    tokenizer: str | None = None,
    derived: dict[str, Any] | None = None,
    previous: dict[str, Any] | None = None,
) -> Data:
    learnt = decisions(derived or previous)
    files = file_sets(path, eval_path, learnt, wanted=_is_shard, shards=True)
    coder = Tokenizer(tokenizer) if tokenizer else None
    vocab_size = vocab_size or (coder.size if coder else (derived or {}).get("vocab_size"))
    vocab_size = vocab_size or vocab_size_in_meta(files["train"][0].parent)
    shards = {
        name: [open_shard(file, dtype, vocab_size) for file in dict.fromkeys(paths)]
        for name, paths in files.items()
    }
    vocab_size = vocab_size or _vocab_size([shard for some in shards.values() for shard in some])
    whole, total = shards["train"], sum(shard.length for shard in shards["train"])

    def read(start: int, stop: int) -> np.ndarray:
        return np.concatenate([[], *(shard.tokens for shard in _between(whole, start, stop, 1))])

    start, stop = hold_out_end(total, read, learnt, 0 if "eval" in shards else eval_fraction)
    if "eval" not in shards and eval_fraction:
        shards["train"] = _between(whole, 0, start) + _between(whole, stop, total)
        shards["eval"] = _between(whole, start, stop)
        if not all(shards.values()):
            raise UsageError(
                f"data.eval_fraction={eval_fraction} can't divide {total:,} tokens. Set "
                "data.eval_path."
            )
    for name, some in shards.items():
        types = " and ".join(sorted({shard.dtype.name for shard in some}))
        where = some[0].path.name + (f" and {len(some) - 1:,} more" if len(some) > 1 else "")
        log.info(f"The {name} set has {sum(s.length for s in some):,} tokens of {types}: {where}.")
    first = learnt["checksums"] = dict((derived or previous or {}).get("checksums", {}))
    sets = {
        name: ShardWindows(some, seq_len, vocab_size, _contents(name, some, first))
        for name, some in shards.items()
    }
    learnt |= {"vocab_size": vocab_size} | ({"tokenizer": coder.identity} if coder else {})
    return Data(sets.pop("train"), sets.pop("eval", None), vocab_size, sets, derived=learnt)


class ShardWindows:
    """Each token of a shard but its first is a target once. Padding at its end has weight 0."""

    uses_rng = False  # so it may be read beside the steps

    def __init__(self, shards: list[Shard], length: int, vocab_size: int, contents: str) -> None:
        self._shards, self._length, self._vocab_size = shards, length, vocab_size
        self._starts = np.cumsum([0, *(-(-(shard.length - 1) // length) for shard in shards)])
        forms = [(shard.dtype.str, shard.offset, shard.length) for shard in shards]
        self._fingerprint = xxhash.xxh3_128_hexdigest(f"{contents} {forms} {length}".encode())
        # So that a vocabulary that is too small shows before training, as a rule.
        spread = np.linspace(0, len(self) - 1, 64).astype(int)
        self.__getitems__(np.unique(spread).tolist())

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        batch = self.__getitems__([range(len(self))[index]])
        return {key: rows[0] for key, rows in batch.items()}

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        rows = np.zeros((len(indices), self._length + 1), np.int32)
        weights = np.zeros((len(indices), self._length), np.float32)
        numbers = np.searchsorted(self._starts, indices, side="right") - 1
        for row, (index, number) in enumerate(zip(indices, numbers, strict=True)):
            shard, start = self._shards[number], (index - self._starts[number]) * self._length
            window = shard.tokens[start : start + self._length + 1]
            if window.min() < 0 or window.max() >= self._vocab_size:
                token = window.min() if window.min() < 0 else window.max()
                raise UsageError(
                    f"{shard.path} has the token {token} as {shard.dtype.name}, outside a "
                    f"vocabulary of {self._vocab_size:,}. Check data.vocab_size and data.dtype."
                )
            rows[row, : len(window)], weights[row, : len(window) - 1] = window, 1
        return {"inputs": rows[:, :-1].copy(), "targets": rows[:, 1:].copy(), "weights": weights}

    def fingerprint(self) -> str:
        return self._fingerprint


def _is_shard(file: Path) -> bool:
    return file.suffix.lower() in (".bin", ".npy")


def _between(shards: list[Shard], start: int, stop: int, shortest: int = 2) -> list[Shard]:
    """Returns the parts of the shards that hold those tokens, counted from the first shard."""
    parts = []
    for shard in shards:
        parts.append(shard.part(max(start, 0), min(stop, shard.length)))
        start, stop = start - shard.length, stop - shard.length
    return [part for part in parts if part.length >= shortest]


def _contents(name: str, shards: list[Shard], first: dict[str, str]) -> str:
    """Returns a text that changes with any token. `first` has the run's first checksums by set.

    Runs know a large set by a sample, to which its checksum is added once that has changed.
    """
    files = [shard.path for shard in shards]
    whole = fingerprint_files(files)
    if sum(file.stat().st_size for file in files) <= MOST_BYTES_READ:
        return whole
    sampled = "".join(xxhash.xxh3_128_hexdigest(sample(file)) for file in files)
    return sampled if first.setdefault(name, whole) == whole else sampled + whole


def _vocab_size(shards: list[Shard]) -> int:
    if implied := {shard.vocab_size for shard in shards if shard.vocab_size}:
        if len(implied) > 1:
            raise UsageError("Some shards have GPT-2's header, and some Llama 3's. Use one kind.")
        log.info(f"By llm.c's header, the vocabulary has {min(implied):,} tokens.")
        return min(implied)
    fix = "Set data.vocab_size, which is 50257 for GPT-2, or data.tokenizer."
    if sum(shard.length * shard.dtype.itemsize for shard in shards) > MOST_BYTES_READ:
        raise UsageError(f"These shards don't say how large their vocabulary is. {fix}")
    largest, shard = max(((int(s.tokens.max()), s) for s in shards), key=lambda pair: pair[0])
    if largest >= LARGEST_VOCABULARY:
        raise UsageError(
            f"{shard.path} has the token {largest:,} as {shard.dtype.name}. Check data.dtype. If "
            "that is right, set data.vocab_size."
        )
    log.info(f"The largest token is {largest:,}, so data.vocab_size is taken as {largest + 1:,}.")
    return largest + 1
