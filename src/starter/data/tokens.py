"""`data=tokens`: text that is already tokens, in memory-mapped shards.

A shard is a .npy array, llm.c's .bin with its header, or nanoGPT's without one.
"""

import functools
import logging
import pickletools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from pydantic import NonNegativeInt, PositiveInt

from starter.data.documents import isolate, load_with_end_token
from trainkeel import UsageError
from trainkeel.data import Batch, Data, fingerprint_files
from trainkeel.data.readers.sets import decisions, file_sets, hold_out_end
from trainkeel.data.readers.text import Tokenizer

log = logging.getLogger(__name__)

MOST_BYTES_READ = 2**31  # to find the vocabulary's size, or a set's fingerprint
HEADER_INTS = 256
# llm.c's magic number and version, to the tokens' type and the vocabulary: GPT-2's and Llama 3's.
LLM_C = {(20240520, 1): ("<u2", 50257), (20240801, 7): ("<u4", 128256)}
LLM_C_END_TOKENS = {50257: 50256, 128256: 128000}  # what it writes between documents
LARGEST_VOCABULARY = 2**21
SAMPLES, SAMPLE_BYTES = 64, 4096


def tokens(
    path: str | list[str],
    eval_path: str | list[str] | None = None,
    eval_fraction: float = 0.1,
    seq_len: PositiveInt = 128,
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None,
    vocab_size: PositiveInt | None = None,
    tokenizer: str | None = None,
    mask_documents: bool = False,
    end_token: NonNegativeInt | None = None,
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
    end = _end_token(end_token, tokenizer, whole[0], vocab_size) if mask_documents else None
    sets = {
        name: ShardWindows(some, seq_len, vocab_size, _contents(name, some, first), end)
        for name, some in shards.items()
    }
    learnt |= {"vocab_size": vocab_size} | ({"tokenizer": coder.identity} if coder else {})
    return Data(sets.pop("train"), sets.pop("eval", None), vocab_size, sets, derived=learnt)


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype
    offset: int  # bytes before the first token
    length: int
    vocab_size: int | None = None  # where the format implies one

    @property
    def tokens(self) -> np.ndarray:
        return _mapped(self)

    def part(self, start: int, stop: int) -> "Shard":
        return replace(self, offset=self.offset + start * self.dtype.itemsize, length=stop - start)


@functools.lru_cache(128)  # each map holds a file open, and a corpus may have thousands
def _mapped(shard: Shard) -> np.ndarray:
    return np.asarray(np.memmap(shard.path, shard.dtype, "r", shard.offset, (shard.length,)))


class ShardWindows:
    """Each token of a shard but its first is a target once. Padding at its end has weight 0."""

    uses_rng = False  # so it may be read beside the steps

    def __init__(
        self,
        shards: list[Shard],
        length: int,
        vocab_size: int,
        contents: str,
        end_token: int | None = None,
    ) -> None:
        """With `end_token`, documents are kept apart."""
        self._end_token, self.has_positions = end_token, end_token is not None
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
        batch = {"inputs": rows[:, :-1].copy(), "targets": rows[:, 1:].copy(), "weights": weights}
        return batch if self._end_token is None else isolate(batch, self._end_token)

    def fingerprint(self) -> str:
        return self._fingerprint


def _end_token(given: int | None, tokenizer: str | None, shard: Shard, vocab_size: int) -> int:
    fix = "Set data.end_token to the number of the token between documents."
    end = LLM_C_END_TOKENS.get(shard.vocab_size or 0) if given is None else given
    if end is None and tokenizer:
        end = load_with_end_token(tokenizer, vocab_size, fix).eos_token_id
    if end is None or end >= vocab_size:
        raise UsageError(f"data.mask_documents needs one of the {vocab_size:,} tokens. {fix}")
    return end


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


def open_shard(path: Path, dtype: str | None, vocab_size: int | None) -> Shard:
    """The file's first bytes tell its format. Its name can't, as some .npy files have no header."""
    if path.suffix.lower() in (".txt", ".jsonl", ".pkl"):
        raise UsageError(f"{path} is no file of tokens. For text, use data=text or data=chat.")
    _mapped.cache_clear()  # the file may have been replaced
    with path.open("rb") as file:
        head = file.read(4 * HEADER_INTS)
    ints = np.frombuffer(head[: len(head) // 4 * 4], "<i4")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        shard = _npy(path)
    # llm.c's magic numbers are dates, and the rest of its header is mostly zeros.
    elif len(ints) > 32 and 20240000 < ints[0] < 20300000 and not ints[32:].any():
        shard = _llm_c(path, *ints[:3].tolist())
    else:
        shard = _raw(path, dtype, vocab_size)
    if dtype and shard.dtype.name != dtype:
        raise UsageError(f"{path} says that it holds {shard.dtype.name}. Set data.dtype=null.")
    if shard.length < 2:
        raise UsageError(f"{path} has fewer than two tokens. Write it again, or remove it.")
    return shard


def sample(path: Path) -> bytes:
    """Blocks from all over the file, or all of a small one."""
    blocks = np.linspace(0, path.stat().st_size // SAMPLE_BYTES, SAMPLES).astype(int)
    with path.open("rb") as file:
        parts = []
        for block in np.unique(blocks).tolist():
            file.seek(block * SAMPLE_BYTES)
            parts.append(file.read(SAMPLE_BYTES))
    return b"".join(parts)


def vocab_size_in_meta(folder: Path) -> int | None:
    """From nanoGPT's meta.pkl. Its opcodes are only listed, since unpickling could run code."""
    try:
        opcodes = pickletools.genops((folder / "meta.pkl").read_bytes())
        values = (value for op, value, _ in opcodes if "PUT" not in op.name)
        rest = dropwhile(lambda value: value != "vocab_size", values)
        _, size, *_ = (value for value in rest if value is not None)
    except (OSError, ValueError):
        return None
    return size if isinstance(size, int) else None


def _npy(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        raise UsageError(f"Can't read {path} ({error}). Save a flat array of integers.") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UsageError(
            f"{path} holds {array.dtype} of shape {array.shape}. Save a flat array of integers, "
            "without padding."
        )
    return Shard(path, array.dtype, array.offset, len(array))


def _llm_c(path: Path, magic: int, version: int, length: int) -> Shard:
    if (magic, version) not in LLM_C:
        raise UsageError(
            f"{path} has a header like llm.c's, but {magic} in version {version} isn't one of its "
            "token formats. Name only files of tokens in data.path."
        )
    dtype, vocab_size = LLM_C[magic, version]
    shard = Shard(path, np.dtype(dtype), 4 * HEADER_INTS, length, vocab_size)
    if (found := (path.stat().st_size - shard.offset) / shard.dtype.itemsize) != length:
        raise UsageError(
            f"{path} has {found:,.0f} tokens, but its header says {length:,}. Write it again."
        )
    return shard


def _raw(path: Path, name: str | None, vocab_size: int | None) -> Shard:
    """It is taken for nanoGPT's uint16 only if its contents rule the other widths out."""
    dtype, size, content = np.dtype(name or "uint16"), path.stat().st_size, sample(path)
    # A type that was asked for is doubted only on strong evidence.
    largest, doubt = vocab_size or (256**dtype.itemsize if name else LARGEST_VOCABULARY), None
    if size % dtype.itemsize:
        doubt = f"its {size:,} bytes are no whole number of {dtype}"
    elif _reads_as_wider(content, dtype.itemsize, largest):
        doubt = f"as {dtype}, every second token would be about 0"
    elif not name and content and vocab_size and vocab_size > 2**16:
        doubt = f"{dtype} can't hold a vocabulary of {vocab_size:,}"
    elif not name and content and _may_be_bytes(content):
        doubt = "it may hold a byte a token"
    if doubt:
        raise UsageError(
            f"{path} has no header to give its type, and {doubt}. Set data.dtype to the type that "
            "wrote it, such as uint8, uint16 or uint32."
        )
    return Shard(path, dtype.newbyteorder("<"), 0, size // dtype.itemsize)


def _reads_as_wider(content: bytes, width: int, vocab_size: int) -> bool:
    if width == 8 or len(content) % (2 * width):
        return False
    wider = np.frombuffer(content, f"<u{2 * width}")
    # Any pair of bytes is less than some vocabulary, so there only a zero high byte is a sign.
    return bool(wider.any() and wider.max() < (256 if width == 1 else vocab_size))


def _may_be_bytes(content: bytes) -> bool:
    """A token's high and low bytes are spread differently. This is a chi-squared test of that."""
    low, high = (np.bincount(np.frombuffer(content[i::2], np.uint8), minlength=256) for i in (0, 1))
    seen = low + high > 0
    return ((low - high)[seen] ** 2 / (low + high)[seen]).sum() < 2 * seen.sum() + 10
