"""`data=chat`: conversations, with the loss on the answers only."""

import bisect
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import PositiveInt

from starter.data.conversations import Template, Tokens
from starter.data.messages import check_fields_exist, rename_fields
from starter.data.records import Place, blaming, encodings_of, read_records, record_files
from trainkeel import UsageError
from trainkeel.base import wire
from trainkeel.data import Batch, Data, fingerprint_files
from trainkeel.data.cache import cached
from trainkeel.data.readers import sets

log = logging.getLogger(__name__)

CACHE_FORMAT = 4
ROW = np.dtype([(name, "<i8") for name in ("file", "line", "start", "length", "first_answer")])

Fields = dict[str, str | None]


def chat(
    path: str | list[str],
    tokenizer: str,
    eval_path: str | list[str] | None = None,
    eval_fraction: float = 0.1,
    template_path: str | None = None,
    seq_len: PositiveInt = 1024,
    too_long: Literal["truncate", "drop", "refuse"] = "truncate",
    encoding: str | None = None,
    fields: Fields | None = None,
    pack: bool = False,
    derived: dict[str, Any] | None = None,
    previous: dict[str, Any] | None = None,
) -> Data:
    learnt = sets.decisions(derived or previous)
    found = sets.file_sets(path, eval_path, learnt)
    template = Template.load(tokenizer, template_path, learnt, derived or previous)
    files = {name: record_files(some) for name, some in found.items()}
    read = {}
    for name, some in files.items():
        names = encodings_of(some, encoding, learnt)
        corpus = _corpus(some, names, template, fields or {}, is_trained=name == "train")
        read[name] = corpus, _fitting(corpus.rows, some, seq_len, too_long)
    corpus, rows = read["train"]
    held = _hold_out(corpus, rows, files["train"], learnt, eval_fraction if len(read) == 1 else 0)
    if held.any():
        read |= {"train": (corpus, rows[~held]), "eval": (corpus, rows[held])}
    sources: dict[str, Any] = {name: Conversations(*own, seq_len) for name, own in read.items()}
    if pack:
        sources = {name: Packed(source, name) for name, source in sources.items()}
    train, evaluated = sources.pop("train"), sources.pop("eval", None)
    return Data(train, evaluated, template.vocab_size, sources, derived=learnt)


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

    def lengths(self) -> np.ndarray:
        return np.minimum(self._rows["length"] - 1, self.max_length)

    def fingerprint(self) -> str:
        return wire.digest([self._corpus.fingerprint, self._rows["start"], self.max_length])


class Packed:
    """Several whole conversations in each row, which is padded to the full length.

    `positions` starts again at 0 for each conversation, which tells a model to keep them apart.
    """

    uses_rng = False
    has_positions = True

    def __init__(self, conversations: Conversations, name: str) -> None:
        self._conversations, self._length = conversations, conversations.max_length
        lengths = conversations.lengths()
        rows = _best_fit(lengths, self._length)
        self._members = np.argsort(rows, kind="stable")
        self._starts = np.cumsum([0, *np.bincount(rows)])
        log.info(
            f"The {name} set's {len(rows):,} conversations fill "
            f"{lengths.sum() / len(self) / self._length:.0%} of {len(self):,} rows."
        )

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        start, stop = self._starts[range(len(self))[index] :][:2]
        parts = [self._conversations[member] for member in self._members[start:stop]]
        spare = self._length - sum(len(part["inputs"]) for part in parts)
        parts.append({key: np.zeros(spare, array.dtype) for key, array in parts[0].items()})
        for part in parts:
            part["positions"] = np.arange(len(part["inputs"]), dtype=np.int32)
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def fingerprint(self) -> str:
        return wire.digest([self._conversations.fingerprint(), self._members, self._starts])


def _best_fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """Returns each conversation's row: the fullest that has room for it, or else a new one.

    They come in a fixed random order, so that a row isn't made of neighbours in the file.
    """
    rows, count = np.empty(len(lengths), np.int64), 0
    spaces: list[int] = []  # the sizes of the gaps that rows have, in order
    with_space = defaultdict[int, list[int]](list)
    order = np.random.RandomState(0).permutation(len(lengths))  # the same in every NumPy
    for number, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect.bisect_left(spaces, length)) == len(spaces):
            row, space, count = count, room, count + 1
        else:
            row = with_space[space := spaces[at]].pop()
            if not with_space[space]:
                del spaces[at]
        if not with_space[space - length]:
            bisect.insort(spaces, space - length)
        with_space[space - length].append(row)
        rows[number] = row
    return rows


def _corpus(
    files: list[Path], encodings: list[str], template: Template, fields: Fields, is_trained: bool
) -> Corpus:
    """Memory-mapped from a file in the cache: the codes, then the rows, then their number."""
    tokenizer = template.tokenizer
    rules = [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, list(fields.items())]
    rules += [tokenizer.special_tokens_map, encodings, CACHE_FORMAT]

    def write(draft: Path) -> None:
        log.info(f"Making tokens of {sum(f.stat().st_size for f in files):,} bytes of chat, once.")
        rows, start, seen = [], 0, set[str]()
        with draft.open("wb") as out:
            for number, file in enumerate(files):
                for place, record in read_records(file, encodings[number]):
                    seen.update(record)
                    with blaming(f"{file}, {place}"):
                        examples = [*map(_codes, template.encode(rename_fields(record, fields)))]
                    for codes in examples:
                        rows.append((number, place.number, start, len(codes), np.argmax(codes & 1)))
                        out.write(codes.tobytes())
                        start += len(codes)
            if not rows:
                raise UsageError(f"{files[0]} is empty. Give it one JSON object a line.")
            if is_trained:
                check_fields_exist(fields, seen, files[0])
            out.write(np.array(rows, ROW).tobytes() + len(rows).to_bytes(8, "little"))

    key = wire.digest(["chat", fingerprint_files(files), rules])
    entry = cached("tokens", key, write, files)
    content = np.asarray(np.memmap(entry, np.uint8, "r"))
    cut = len(content) - 8 - int.from_bytes(content[-8:].tobytes(), "little") * ROW.itemsize
    return Corpus(content[:cut].view("<i4"), content[cut:-8].view(ROW), fingerprint_files([entry]))


def _codes(example: Tokens) -> np.ndarray:
    tokens, learnt = example
    learnt[:1] = False  # nothing comes before the first token to predict it from
    if not learnt.any():
        raise ValueError("it has no token to learn. Lengthen it, or remove it")
    return (2 * np.array(tokens) + learnt).astype("<i4")


def _hold_out(
    corpus: Corpus, rows: np.ndarray, files: list[Path], learnt: dict[str, Any], fraction: float
) -> np.ndarray:
    """Returns a mask of `rows`. A record's examples stay together, as they share its turns."""
    records = rows[["file", "line"]]
    is_first = np.append(True, records[1:] != records[:-1])
    starts, stops = rows["start"][is_first], (rows["start"] + rows["length"])[np.roll(is_first, -1)]
    spans = zip(starts.tolist(), stops.tolist(), strict=True) if fraction else ()
    keys = sets.example_keys([corpus.codes[start:stop].data for start, stop in spans])
    places = [f"{files[file].name}:{line}" for file, line in records[is_first].tolist()]
    held = sets.hold_out(np.zeros(len(places), int), keys, places, learnt, fraction)
    return held[np.cumsum(is_first) - 1]


def _fitting(rows: np.ndarray, files: list[Path], seq_len: int, policy: str) -> np.ndarray:
    """Returns the rows that `policy` keeps. One token past `seq_len` fits, as the last target."""
    long = rows["length"] > seq_len + 1
    if not long.any():
        return rows
    first, longest = rows[long][0], rows["length"].max() - 1
    place = Place(files[first["file"]], first["line"])
    problem = (
        f"{long.sum():,} of {len(rows):,} examples are longer than data.seq_len={seq_len}, such "
        f"as {place.file}, {place}. The longest has {longest:,} tokens."
    )
    dropped = long if policy == "drop" else rows["first_answer"] > seq_len
    if policy == "refuse" or dropped.all():
        others = ", or set data.too_long=truncate or drop" if policy == "refuse" else ""
        raise UsageError(f"{problem} Raise data.seq_len{others}.")
    cut = (long & ~dropped).sum()
    log.warning(f"{problem} Cut short: {cut:,}. Left out: {dropped.sum():,}.")
    return rows[~dropped]
