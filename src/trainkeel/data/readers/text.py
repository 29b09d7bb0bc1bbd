"""`data=text`: text files as bytes, or as a Hugging Face tokenizer's tokens."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import yaml
from hydra.utils import get_object
from pydantic import PositiveInt

from trainkeel.base import wire
from trainkeel.base.errors import UsageError, describe
from trainkeel.base.project import SHIPPED_CONF
from trainkeel.data.cache import cached, fingerprint_files
from trainkeel.data.readers.decoding import encodings, is_jsonl, read_text
from trainkeel.data.readers.sets import decisions, file_sets, hold_out_end
from trainkeel.data.source import Batch, Data

log = logging.getLogger(__name__)

# The reader of documents isn't part of this package, so its name comes from the shipped config.
_CONF = SHIPPED_CONF / "data" / "text.yaml"
_DOCUMENTS = yaml.safe_load(_CONF.read_bytes()).get("documents", "") if _CONF.exists() else ""
_CACHE_FORMAT = 2
_PIECES_AT_A_TIME = 16
_LAST_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)
_HAS_DOCUMENTS = re.compile(r"\.(jsonl?|ndjson|parquet)(\.gz)?$", re.IGNORECASE)


def text(
    path: str | list[str] | None = None,
    eval_path: str | list[str] | None = None,
    eval_fraction: float = 0.1,
    seq_len: PositiveInt = 128,
    tokenizer: str | None = None,
    encoding: str | None = None,
    column: str | None = "text",
    mask_documents: bool = False,
    documents: str = _DOCUMENTS,
    derived: dict[str, Any] | None = None,
    previous: dict[str, Any] | None = None,
) -> Data:
    coder = Tokenizer(tokenizer) if tokenizer else Bytes()
    if (derived or {}).get("tokenizer", coder.identity) != coder.identity:
        raise UsageError("This run was trained with another tokenizer. Set data.tokenizer to it.")
    learnt = decisions(derived or previous) | {"tokenizer": coder.identity}
    files = file_sets(path or str(_python_reference()), eval_path, learnt, free_names=True)
    windows, tokenize = Windows, _tokens
    typical = (max(some, key=lambda f: (is_jsonl(f), f.stat().st_size)) for some in files.values())
    if mask_documents or (column and any(_HAS_DOCUMENTS.search(file.name) for file in typical)):
        reader = get_object(documents)(coder, tokenizer, column, mask_documents)
        windows, tokenize = reader.windows, reader.tokens
    read = {name: tokenize(some, coder, encoding, learnt) for name, some in files.items()}
    tokens, contents = read.pop("train")
    fraction = 0 if read else eval_fraction
    start, stop = hold_out_end(len(tokens), lambda a, b: tokens[a:b], learnt, fraction)
    if stop < len(tokens):  # text has been added after the held-out part
        train = windows(tokens, seq_len, [contents, start, stop], coder, range(start, stop))
    else:
        train = windows(tokens[:start], seq_len, [contents, 0], coder)
    sets = {name: windows(own, seq_len, [found, 0], coder) for name, (own, found) in read.items()}
    if fraction:
        sets["eval"] = windows(tokens[start:stop], seq_len, [contents, start], coder)
    return Data(train, sets.pop("eval", None), coder.size, sets, derived=learnt)


class Windows:
    """Every token but the first is a target once. The last window is padded, with weight 0."""

    def __init__(
        self, tokens: np.ndarray, length: int, identity: Any, coder: Any, skipped: range = range(0)
    ) -> None:
        self._tokens, self._length, self._coder = np.asarray(tokens), length, coder
        self._skipped, self._count = skipped, len(tokens) - len(skipped)
        self._fingerprint = wire.digest([identity, len(tokens), length])

    def __len__(self) -> int:
        return max(0, -(-(self._count - 1) // self._length))

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        batch = self.__getitems__([range(len(self))[index]])
        return {key: rows[0] for key, rows in batch.items()}

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        at = np.asarray(indices)[:, None] * self._length + np.arange(self._length + 1)
        places = at + (at >= self._skipped.start) * len(self._skipped)
        tokens = self._tokens.take(places, mode="clip")
        return {
            "inputs": tokens[:, :-1].astype(np.int32),
            "targets": tokens[:, 1:].astype(np.int32),
            "weights": (at[:, 1:] < self._count).astype(np.float32),
        }

    def origin(self, index: int) -> str:
        """The files are joined, so this gives a text to search them for."""
        start = index * self._length
        start += len(self._skipped) if start >= self._skipped.start else 0
        opening = self._tokens[start : start + min(self._length, 40)].tolist()
        return f"token {start}, {self._coder.decode(opening)[:40]!r}"

    def fingerprint(self) -> str:
        return self._fingerprint


class Bytes:
    identity, size, rules = "bytes", 256, None

    def encode(self, pieces: Iterable[str]) -> Iterator[Any]:
        return (np.frombuffer(piece.encode(), np.uint8) for piece in pieces)

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Tokenizer:
    """Through `tokenizers`, which loads in a moment, imports no framework and runs no code."""

    def __init__(self, name: str) -> None:
        try:
            import tokenizers

            if (local := Path(name).expanduser()).exists():
                file = local / "tokenizer.json" if local.is_dir() else local
                self._tokenizer = tokenizers.Tokenizer.from_file(str(file))
            else:
                self._tokenizer = tokenizers.Tokenizer.from_pretrained(name)
        except Exception as error:
            raise UsageError(
                f"Can't load data.tokenizer={name} ({describe(error).splitlines()[0]}). It needs "
                "pip install tokenizers, and a Hugging Face name or a folder with a tokenizer.json."
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        vocabulary = self._tokenizer.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.identity = wire.digest(sorted(vocabulary.items()))
        self.rules = wire.digest(self._tokenizer.to_str())

    def encode(self, pieces: Iterable[str]) -> Iterator[Any]:
        pieces = _cut_between_words(pieces)
        while group := list(itertools.islice(pieces, _PIECES_AT_A_TIME)):
            for encoded in self._tokenizer.encode_batch(group, add_special_tokens=False):
                yield encoded.ids

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


def _tokens(
    files: list[Path], coder: Bytes | Tokenizer, encoding: str | None, learnt: dict[str, Any]
) -> tuple[np.ndarray, str]:
    """Returns the tokens, memory-mapped from the cache, and their fingerprint."""
    dtype = np.min_scalar_type(coder.size - 1).newbyteorder("<")
    names = encodings(files, encoding, learnt)
    key = wire.digest([_CACHE_FORMAT, fingerprint_files(files), coder.rules, names])

    def write(draft: Path) -> None:
        log.info(f"Making tokens of {sum(f.stat().st_size for f in files):,} bytes of text, once.")
        with draft.open("wb") as file:
            for tokens in coder.encode(_joined(files, names)):
                file.write(np.asarray(tokens, dtype).tobytes())
            if not file.tell():
                raise UsageError(f"{files[0]} has no text.")

    entry = cached("tokens", key, write, files)
    return np.memmap(entry, dtype, mode="r"), fingerprint_files([entry])


def _joined(files: list[Path], names: list[str]) -> Iterator[str]:
    """Each file starts on a new line."""
    piece = "\n"
    for file, encoding in zip(files, names, strict=True):
        if not piece.endswith("\n"):
            yield (piece := "\n")
        for piece in read_text(file, encoding):
            yield piece


def _cut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    """Tokenizers split before a space anyway, so a cut there leaves the tokens as they were."""
    rest = ""
    for piece in pieces:
        if rest and (match := _LAST_WORD_END.match(piece)):
            yield rest + piece[: match.end()]
            rest = piece[match.end() :]
        elif len(rest) > 2**20:  # a script without spaces
            yield rest
            rest = piece
        else:
            rest += piece
    yield rest


def _python_reference() -> Path:
    """The language reference that Python ships for help(), by the Python Software Foundation."""
    content = "\n".join(dict.fromkeys(topics.values())).encode()
    name = f"python-{wire.digest(content)}.txt"
    return cached("text", name, lambda draft: draft.write_bytes(content))
