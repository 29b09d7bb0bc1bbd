"""The part of `data=text` that reads documents, and the masks that keep documents apart."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from starter.data.conversations import load_tokenizer
from starter.data.records import blaming, encodings_of, has_records, read_records, record_files
from trainkeel import UsageError
from trainkeel.base import wire
from trainkeel.data import Batch, fingerprint_files
from trainkeel.data.cache import cached
from trainkeel.data.readers.decoding import read_text
from trainkeel.data.readers.text import Windows

log = logging.getLogger(__name__)

CACHE_FORMAT = 1
BYTES_AT_A_TIME = 2**18
END_OF_BYTES = 0  # no text has this byte
_TEXT_FILE = re.compile(r"(?!readme|licen[cs]e).*\.(txt|md)(\.gz)?", re.IGNORECASE)


def isolate(batch: Batch, end_token: int) -> Batch:
    """Adds `positions`, which start again after each end token, to keep the documents apart.

    The token after an end token isn't learnt, since nothing of its own document comes before it.
    """
    is_end = batch["inputs"] == end_token
    places = np.arange(is_end.shape[1], dtype=np.int32)
    starts = np.maximum.accumulate(np.roll(is_end, 1, axis=1) * places, axis=1)
    return batch | {"positions": places - starts, "weights": batch["weights"] * ~is_end}


def load_with_end_token(name: str, vocab_size: int, fix: str) -> Any:
    """Returns transformers' tokenizer, since tokenizer.json doesn't say which token ends a text."""
    tokenizer = load_tokenizer("data.tokenizer", name)
    if tokenizer.eos_token_id is None or tokenizer.eos_token_id >= vocab_size:
        raise UsageError(f"data.tokenizer={name} has no end token to tell documents apart. {fix}")
    return tokenizer


class IsolatedWindows(Windows):
    uses_rng = False  # so it may be read beside the steps
    has_positions = True

    def __init__(self, *args: Any, end_token: int) -> None:
        super().__init__(*args)
        self._end_token = end_token

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return isolate(super().__getitems__(indices), self._end_token)


class Documents:
    """Each record's `column` is a document, and so is each file of plain text.

    A document gets the start token if the tokenizer adds one to a text, and always the end token.
    """

    def __init__(self, coder: Any, tokenizer: str | None, column: str | None, mask: bool) -> None:
        self._column, self._tokenizer = column, None
        self._start: list[int] = []
        self._end = END_OF_BYTES
        if tokenizer:
            fix = "Give its folder a tokenizer_config.json with an eos_token."
            self._tokenizer = own = load_with_end_token(tokenizer, coder.size, fix)
            self._end = own.eos_token_id
            self._start = [token for token in own("a").input_ids[:1] if token == own.bos_token_id]
        self.windows = partial(IsolatedWindows, end_token=self._end) if mask else Windows

    def tokens(
        self, files: list[Path], coder: Any, encoding: str | None, learnt: dict[str, Any]
    ) -> tuple[np.ndarray, str]:
        """Returns the tokens, memory-mapped from the cache, and their fingerprint."""
        if self._column and any(map(has_records, files)):
            texts = {file for file in files if _TEXT_FILE.fullmatch(file.name)}
            kept = texts | set(record_files([file for file in files if file not in texts]))
            files = [file for file in files if file in kept]
        names = encodings_of(files, encoding, learnt)
        dtype = np.min_scalar_type(coder.size - 1).newbyteorder("<")

        def write(draft: Path) -> None:
            log.info(f"Making tokens of {sum(f.stat().st_size for f in files):,} bytes, once.")
            with draft.open("wb") as out:
                for file, name in zip(files, names, strict=True):
                    for tokens in self._read(file, name, coder):
                        out.write(np.asarray(tokens, dtype).tobytes())
                if not out.tell():
                    raise UsageError(f"{files[0]} has no text.")

        rules = [CACHE_FORMAT, coder.rules, names, self._column, self._start, self._end]
        key = wire.digest(["documents", fingerprint_files(files), rules])
        entry = cached("tokens", key, write, files)
        return np.memmap(entry, dtype, mode="r"), fingerprint_files([entry])

    def _read(self, file: Path, encoding: str, coder: Any) -> Iterator[Any]:
        """Yields the file's tokens in pieces."""
        if not (self._column and has_records(file)):
            yield from self._delimited(coder.encode(read_text(file, encoding)))
            return
        for texts in _texts(file, encoding, self._column):
            if self._tokenizer is None:
                encoded = coder.encode(texts)
            else:
                backend = self._tokenizer.backend_tokenizer
                encoded = (e.ids for e in backend.encode_batch(texts, add_special_tokens=False))
            for tokens in encoded:
                yield from self._delimited(iter([tokens]))

    def _delimited(self, pieces: Iterator[Any]) -> Iterator[Any]:
        """Adds the start and the end token to one document, unless it has them or is empty."""
        last = None
        for piece in filter(len, pieces):
            if last is None and [piece[0]] != self._start:
                yield self._start
            yield piece
            last = piece[-1]
        if last is not None and last != self._end:
            yield [self._end]


def _texts(file: Path, encoding: str, column: str) -> Iterator[list[str]]:
    """Yields the documents that aren't empty, a few at a time."""
    texts, size = [], 0
    for place, record in read_records(file, encoding, column):
        with blaming(f"{file}, {place}"):
            if column not in record:
                raise ValueError(
                    f"it has no field {column}, but {', '.join(record) or 'nothing'}. Set "
                    "data.column to the field with the text, or to null to learn the file as it is "
                    "written. For conversations, use data=chat"
                )
            if not isinstance(text := record[column], str | None):
                raise ValueError(f"its {column} is {text!r:.60}. Name a text in data.column")
            size += len((text or "").encode())  # fails on half of an escaped emoji
        if text:
            texts.append(text)
        if size > BYTES_AT_A_TIME:
            yield texts
            texts, size = [], 0
    yield texts
