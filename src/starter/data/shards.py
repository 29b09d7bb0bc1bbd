"""One file of tokens: a .npy array, llm.c's .bin with its header, or nanoGPT's without one."""

import functools
import pickletools
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path

import numpy as np

from trainkeel import UsageError

HEADER_INTS = 256
# llm.c's magic number and version, to the tokens' type and the vocabulary: GPT-2's and Llama 3's.
LLM_C = {(20240520, 1): ("<u2", 50257), (20240801, 7): ("<u4", 128256)}
LARGEST_VOCABULARY = 2**21
SAMPLES, SAMPLE_BYTES = 64, 4096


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
