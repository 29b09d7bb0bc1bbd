"""`data=tokens`: text that is already tokens, in memory-mapped shards."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from pydantic import PositiveInt

from starter.data.shards import LARGEST_VOCABULARY, Shard, open_shard, sample, vocab_size_in_meta
from trainkeel import UsageError
from trainkeel.data import Batch, Data, fingerprint_files
from trainkeel.data.readers.paths import existing, files_under
from trainkeel.data.readers.split import check_fraction
from trainkeel.data.readers.text import Tokenizer

log = logging.getLogger(__name__)

EVAL_WORDS = {"val", "valid", "validation", "dev", "eval", "test"}
MOST_BYTES_READ = 2**31  # of a set at the start. A larger one is only sampled


def tokens(
    path: str | list[str],
    eval_path: str | list[str] | None = None,
    eval_fraction: float = 0.1,
    seq_len: PositiveInt = 128,
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None,
    vocab_size: PositiveInt | None = None,
    tokenizer: str | None = None,
    derived: dict[str, Any] | None = None,
) -> Data:
    check_fraction(eval_fraction)
    files = _sets(path, eval_path, evaluating=derived is not None)
    coder = Tokenizer(tokenizer) if tokenizer else None
    vocab_size = vocab_size or (coder.size if coder else (derived or {}).get("vocab_size"))
    vocab_size = vocab_size or vocab_size_in_meta(files["train"][0].parent)
    shards = {
        name: [open_shard(file, dtype, vocab_size) for file in paths]
        for name, paths in files.items()
    }
    vocab_size = vocab_size or _vocab_size([shard for some in shards.values() for shard in some])
    if "eval" not in shards and eval_fraction:
        shards["train"], shards["eval"] = _hold_out(shards["train"], eval_fraction)
    for name, some in shards.items():
        types = " and ".join(sorted({shard.dtype.name for shard in some}))
        where = some[0].path.name + (f" and {len(some) - 1:,} more" if len(some) > 1 else "")
        log.info(f"The {name} set has {sum(s.length for s in some):,} tokens of {types}: {where}.")
    sets = {name: ShardWindows(some, seq_len, vocab_size) for name, some in shards.items()}
    learnt = {"vocab_size": vocab_size} | ({"tokenizer": coder.identity} if coder else {})
    return Data(sets.pop("train"), sets.pop("eval", None), vocab_size, sets, derived=learnt)


class ShardWindows:
    """Each token of a shard but its first is a target once. Padding at its end has weight 0."""

    def __init__(self, shards: list[Shard], length: int, vocab_size: int) -> None:
        self._shards, self._length, self._vocab_size = shards, length, vocab_size
        self._starts = np.cumsum([0, *(-(-(shard.length - 1) // length) for shard in shards)])
        files = [shard.path for shard in shards]
        if sum(file.stat().st_size for file in files) <= MOST_BYTES_READ:
            contents = fingerprint_files(files)
        else:
            contents = "".join(xxhash.xxh3_128_hexdigest(sample(file)) for file in files)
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


def _sets(
    path: str | list[str], eval_path: str | list[str] | None, evaluating: bool
) -> dict[str, list[Path]]:
    """A file that is named for evaluation, by its own name or by eval_path, is never trained on."""
    files = _files("data.path", path)
    chosen = _files("data.eval_path", eval_path) if eval_path else []
    root = os.path.commonpath([file.parent for file in files])
    sets: dict[str, list[Path]] = {"train": [], "eval": [], "test": []}
    for file in files:
        name = str(file.relative_to(root)).lower()
        words = set(re.findall("([a-z]+?)(?:ing)?(?:set|data)?(?![a-z])", name))
        if any(map(file.samefile, chosen)):
            continue
        # A corpus may have such a word in its own name, as in test_train.bin and test_val.bin.
        held = set() if "train" in words else words & EVAL_WORDS
        sets["test" if held == {"test"} else "eval" if held else "train"].append(file)
    sets["eval"] = chosen or sets["eval"] or sets.pop("test")
    if evaluating:  # where the training data is gone, eval.py is given other data as both keys
        sets["train"] = sets["train"] or sets["eval"]
    if not sets["train"]:
        raise UsageError(
            f"data.path has only shards for evaluation, such as {files[0]}. Give it the others."
        )
    return {name: found for name, found in sets.items() if found}


def _hold_out(shards: list[Shard], fraction: float) -> tuple[list[Shard], list[Shard]]:
    """Cuts the last `fraction` of the tokens off."""
    total = sum(shard.length for shard in shards)
    left, train, held = total - round(total * fraction), [], []
    for shard in shards:
        cut = min(left, shard.length)
        train.append(shard.part(0, cut))
        held.append(shard.part(cut, shard.length))
        left -= cut
    train, held = ([shard for shard in part if shard.length > 1] for part in (train, held))
    if not (train and held):
        raise UsageError(
            f"data.eval_fraction={fraction} can't divide {total:,} tokens. Set data.eval_path."
        )
    log.info(f"Holding out the last {fraction:.3%} of the tokens, as no shard is named val.")
    return train, held


def _files(key: str, paths: str | list[str]) -> list[Path]:
    found = []
    for given in [paths] if isinstance(paths, str) else paths:
        pattern = os.path.expanduser(given)
        matches = [] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        for path in [Path(match) for match in matches] or [existing(key, given)]:
            if path.is_file() and not matches:
                found.append(path)
            else:
                inside = files_under(path) if path.is_dir() else [path]
                found += [file for file in inside if file.suffix.lower() in (".bin", ".npy")]
    if not found:
        raise UsageError(f"{key}={paths} has no .bin or .npy file. For text, use data=text.")
    if texts := [file for file in found if file.suffix.lower() in (".txt", ".jsonl", ".pkl")]:
        raise UsageError(f"{texts[0]} is no file of tokens. For text, use data=text or data=chat.")
    return list(dict.fromkeys(file.absolute() for file in found))


def _vocab_size(shards: list[Shard]) -> int:
    if implied := {shard.vocab_size for shard in shards if shard.vocab_size}:
        if len(implied) > 1:
            raise UsageError("Some shards have GPT-2's header, and some Llama 3's. Use one kind.")
        log.info(f"By llm.c's header, the vocabulary has {min(implied):,} tokens.")
        return min(implied)
    mend = "Set data.vocab_size, which is 50257 for GPT-2, or data.tokenizer."
    if sum(shard.length * shard.dtype.itemsize for shard in shards) > MOST_BYTES_READ:
        raise UsageError(f"These shards don't say how large their vocabulary is. {mend}")
    largest, shard = max(((int(s.tokens.max()), s) for s in shards), key=lambda pair: pair[0])
    if largest >= LARGEST_VOCABULARY:
        raise UsageError(
            f"{shard.path} has the token {largest:,} as {shard.dtype.name}. Check data.dtype. If "
            "that is right, set data.vocab_size."
        )
    log.info(f"The largest token is {largest:,}, so data.vocab_size is taken as {largest + 1:,}.")
    return largest + 1
