"""`data=chat`: conversations in JSONL, with the loss on the answers only."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from jinja2 import TemplateError
from pydantic import PositiveInt

from starter.data.conversations import encode, load_tokenizer
from trainkeel import UsageError
from trainkeel.base import wire
from trainkeel.data import Batch, Data, fingerprint_files
from trainkeel.data.cache import cached
from trainkeel.data.readers import sets
from trainkeel.data.readers.decoding import encodings, is_jsonl, read_text

log = logging.getLogger(__name__)

CACHE_FORMAT = 2
ROW = np.dtype([(name, "<i8") for name in ("file", "line", "start", "length", "first_answer")])


def chat(
    path: str | list[str],
    tokenizer: str,
    eval_path: str | list[str] | None = None,
    eval_fraction: float = 0.1,
    template_path: str | None = None,
    seq_len: PositiveInt = 1024,
    too_long: Literal["truncate", "drop", "refuse"] = "truncate",
    encoding: str | None = None,
    derived: dict[str, Any] | None = None,
    previous: dict[str, Any] | None = None,
) -> Data:
    learnt = sets.decisions(derived or previous)
    others = sets.file_sets(path, eval_path, learnt)
    coder = load_tokenizer("data.tokenizer", tokenizer)
    if template_path:
        file = sets.existing("data.template_path", template_path)
        coder.chat_template = "".join(read_text(file, encodings([file], None, dict(learnt))[0]))
    vocabulary = coder.get_vocab()
    learnt["tokenizer"] = wire.digest(sorted(vocabulary.items()))
    if (derived or learnt)["tokenizer"] != learnt["tokenizer"]:
        raise UsageError("This run was trained with another tokenizer. Set data.tokenizer to it.")

    def read(files: list[Path]) -> tuple[Corpus, np.ndarray]:
        corpus = _corpus(files, coder, encodings(files, encoding, learnt))
        return corpus, _fitting(corpus.rows, files, seq_len, too_long)

    corpus, rows = read(files := _jsonl(others.pop("train")))
    sources = {name: Conversations(*read(_jsonl(some)), seq_len) for name, some in others.items()}
    spans = [] if others else rows[["start", "length"]].tolist()
    keys = sets.example_keys([corpus.codes[start : start + length].data for start, length in spans])
    places = [f"{files[file].name}:{line}" for file, line in rows[["file", "line"]].tolist()]
    fraction = 0 if others else eval_fraction
    if (held := sets.hold_out(np.zeros(len(rows), int), keys, places, learnt, fraction)).any():
        sources["eval"] = Conversations(corpus, rows[held], seq_len)
    train, size = Conversations(corpus, rows[~held], seq_len), max(vocabulary.values()) + 1
    return Data(train, sources.pop("eval", None), size, sources, derived=learnt)


class Corpus(NamedTuple):
    codes: np.ndarray  # each token times two, plus one if it is part of an answer
    rows: np.ndarray  # of ROW
    fingerprint: str


class Conversations:
    """An example has at most `length` tokens. A batch is padded to its longest, with weight 0."""

    uses_rng = False  # so it may be read beside the steps

    def __init__(self, corpus: Corpus, rows: np.ndarray, length: int) -> None:
        self._corpus, self._rows, self.max_length = corpus, rows, length

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        row = self._rows[index]
        codes = self._corpus.codes[row["start"] :][: min(row["length"], self.max_length + 1)]
        tokens, weights = codes >> 1, (codes & 1).astype(np.float32)
        return {"inputs": tokens[:-1], "targets": tokens[1:], "weights": weights[1:]}

    @staticmethod
    def collate(examples: Sequence[dict[str, np.ndarray]]) -> Batch:
        """On the right, where a causal model doesn't look, so it needs no attention mask."""
        longest = max(len(example["inputs"]) for example in examples)
        return {
            key: np.stack([np.pad(e[key], (0, longest - len(e[key]))) for e in examples])
            for key in examples[0]
        }

    def fingerprint(self) -> str:
        return wire.digest([self._corpus.fingerprint, self._rows["start"], self.max_length])


def _jsonl(files: list[Path]) -> list[Path]:
    """Returns the JSONL files, without what lies beside them in a folder, such as a README."""
    found = [file for file in files if is_jsonl(file)] or files
    if left := [file.name for file in files if file not in found]:
        log.warning(f"Leaving out {len(left):,} files that aren't named .jsonl, such as {left[0]}.")
    return found


def _corpus(files: list[Path], tokenizer: Any, names: list[str]) -> Corpus:
    """Memory-mapped from a file in the cache: the codes, then the rows, then their number."""
    rules = [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template]
    rules += [tokenizer.special_tokens_map, names, CACHE_FORMAT]

    def write(draft: Path) -> None:
        log.info(f"Making tokens of {sum(f.stat().st_size for f in files):,} bytes of chat, once.")
        rows, start = [], 0
        with draft.open("wb") as out:
            for number, file in enumerate(files):
                for line, text in _lines(file, names[number]):
                    codes = _codes(text, tokenizer, f"{file}, line {line}")
                    rows.append((number, line, start, len(codes), np.argmax(codes & 1)))
                    out.write(codes.tobytes())
                    start += len(codes)
            if not rows:
                raise UsageError(f"{files[0]} is empty. Give it one JSON object a line.")
            out.write(np.array(rows, ROW).tobytes() + len(rows).to_bytes(8, "little"))

    key = wire.digest(["chat", fingerprint_files(files), rules])
    entry = cached("tokens", key, write, files)
    content = np.asarray(np.memmap(entry, np.uint8, "r"))
    cut = len(content) - 8 - int.from_bytes(content[-8:].tobytes(), "little") * ROW.itemsize
    return Corpus(content[:cut].view("<i4"), content[cut:-8].view(ROW), fingerprint_files([entry]))


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields the lines that aren't blank, with their numbers."""
    number, rest = 1, ""
    for piece in read_text(path, encoding):
        *whole, rest = (rest + piece).split("\n")
        yield from ((at, text) for at, text in enumerate(whole, number) if text.strip())
        number += len(whole)
    if rest.strip():
        yield number, rest


def _codes(text: str, tokenizer: Any, where: str) -> np.ndarray:
    try:
        row = json.loads(text.lstrip("\ufeff"))  # files that were joined each bring their mark
        json.dumps(row, ensure_ascii=False).encode()  # fails on half of an escaped emoji
        tokens, learnt = encode(row, tokenizer)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{where}, isn't JSON ({error.msg} at column {error.colno}). Write one object a line."
        ) from None
    except UnicodeEncodeError as error:
        character = ascii(error.object[error.start])
        raise UsageError(f"{where}: {character} is half of a character. Remove it.") from None
    except (ValueError, TypeError, TemplateError) as error:
        raise UsageError(f"{where}: {str(error).rstrip('.')}.") from None
    learnt[:1] = False  # nothing comes before the first token to predict it from
    if not learnt.any():
        raise UsageError(f"{where}: it has no token to learn. Lengthen it, or remove it.")
    return (2 * np.array(tokens) + learnt).astype("<i4")


def _fitting(rows: np.ndarray, files: list[Path], seq_len: int, policy: str) -> np.ndarray:
    """The rows that `policy` keeps. One token more than `seq_len` fits, as the last target."""
    long = rows["length"] > seq_len + 1
    if not long.any():
        return rows
    first, longest = rows[long][0], rows["length"].max() - 1
    problem = (
        f"{long.sum():,} of {len(rows):,} lines are longer than data.seq_len={seq_len}, such as "
        f"{files[first['file']]}, line {first['line']}. The longest has {longest:,} tokens."
    )
    dropped = long if policy == "drop" else rows["first_answer"] > seq_len
    if policy == "refuse" or dropped.all():
        others = ", or set data.too_long=truncate or drop" if policy == "refuse" else ""
        raise UsageError(f"{problem} Raise data.seq_len{others}.")
    cut = (long & ~dropped).sum()
    log.warning(f"{problem} Cut short: {cut:,}. Left out: {dropped.sum():,}.")
    return rows[~dropped]
