"""Prompts with what goes with them: a better and a worse answer, a record to score, or a text.

The files are those of data=chat. They are tokenized at each start, and held in memory. Every
array is padded on the right with `IGNORED`, which in `labels` also marks tokens that aren't learnt.
"""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from starter.data.conversations import Template
from starter.data.messages import CONVERSATION_FIELDS, check_fields_exist, rename_fields
from starter.data.records import blaming, encodings_of, read_records, record_files
from trainkeel import UsageError
from trainkeel.base import wire
from trainkeel.data import Batch, Data
from trainkeel.data.readers import sets

log = logging.getLogger(__name__)

IGNORED = -100
Record = dict[str, Any]
Example = dict[str, np.ndarray]
Placed = list[tuple[str, Example]]  # each with its place in the files


def prompts(
    path: str | list[str],
    tokenizer: str,
    form: Literal["preferences", "prompts", "seq2seq"],
    eval_path: str | list[str] | None = None,
    eval_fraction: float = 0.1,
    fields: dict[str, str | None] | None = None,
    template_path: str | None = None,
    seq_len: PositiveInt = 512,
    encoding: str | None = None,
    derived: dict[str, Any] | None = None,
    previous: dict[str, Any] | None = None,
) -> Data:
    learnt = sets.decisions(derived or previous)
    files = {k: record_files(v) for k, v in sets.file_sets(path, eval_path, learnt).items()}
    template = Template.load(tokenizer, template_path, learnt, derived or previous)
    seen = set[str]()

    def encode(record: Record) -> Example:
        seen.update(record)
        row = rename_fields(record, fields)
        if form == "preferences":
            return _preference(row, template)
        if form == "seq2seq":
            return _seq2seq(row, template.tokenizer, seq_len)
        return {"inputs": _tokens(template.encode_prompt(row)), "record": _as_array(record)}

    found = {
        name: _read(some, encodings_of(some, encoding, learnt), encode, seq_len)
        for name, some in files.items()
    }
    check_fields_exist(fields or {}, seen, files["train"][0])
    if form == "seq2seq":
        _check_seq2seq(
            [one for some in found.values() for one in some], template.tokenizer, seq_len
        )
    if len(found) == 1:
        found = _hold_out(found["train"], learnt, eval_fraction)
    sources = {name: Examples(examples, seq_len) for name, examples in found.items() if examples}
    train, held = sources.pop("train"), sources.pop("eval", None)
    return Data(train, held, template.vocab_size, sources, derived=learnt)


class Examples:
    uses_rng = False  # so it may be read beside the steps

    def __init__(self, examples: Placed, max_length: int) -> None:
        self._places, self._examples = zip(*examples, strict=True)
        self.max_length = max_length

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]

    def origin(self, index: int) -> str:
        return self._places[index]

    @staticmethod
    def collate(examples: Sequence[Example]) -> Batch:
        batch = {}
        for key in examples[0]:
            rows = [example[key] for example in examples]
            batch[key] = np.full((len(rows), max(map(len, rows))), IGNORED, np.int64)
            for padded, row in zip(batch[key], rows, strict=True):
                padded[: len(row)] = row
        return batch

    def fingerprint(self) -> str:
        return wire.digest([wire.digest(example) for example in self._examples])


def records(batch: Batch) -> list[Record]:
    """Returns each row's record, which travels as the bytes of its JSON: a batch has no strings."""
    return [json.loads(bytes(b for b in row if b != IGNORED)) for row in batch["record"].tolist()]


def _preference(row: Record, template: Template) -> Example:
    example = {}
    pair = template.encode_pair(row)
    for prefix, (tokens, is_answer) in zip(("", "rejected_"), pair, strict=True):
        example[f"{prefix}inputs"] = _tokens(tokens)
        example[f"{prefix}labels"] = _tokens(np.where(is_answer, tokens, IGNORED))
    return example


def _seq2seq(row: Record, tokenizer: Any, seq_len: int) -> Example:
    """The tokenizer cuts a long prompt, since it knows which special tokens must stay."""
    for field in ("prompt", "completion"):
        if not isinstance(row.get(field), str):
            raise ValueError(
                f"it has {', '.join(row) or 'nothing'}, but no text as {field}. If another field "
                f"holds that, set +data.fields.NAME={field}"
            )
    for name in sorted(CONVERSATION_FIELDS - {"system", "prompt", "completion"}):
        if row.get(name):
            raise ValueError(
                f"its field {name} would be left out. Add it to the prompt with +data.fields."
                f"{name}=prompt, or leave it out with +data.fields.{name}=null"
            )
    prompt = "\n\n".join(str(row[name]) for name in ("system", "prompt") if row.get(name))
    inputs = tokenizer(prompt, truncation=True, max_length=seq_len)["input_ids"]
    labels = tokenizer(text_target=row["completion"], verbose=False)["input_ids"]
    # Without an end token the model would never stop. mBART's has a language's code after it.
    if tokenizer.eos_token_id not in (None, *labels[-2:]):
        labels.append(tokenizer.eos_token_id)
    record = _as_array({"prompt": prompt[:200], "completion": row["completion"]})
    return {"inputs": _tokens(inputs), "labels": _tokens(labels), "record": record}


def _check_seq2seq(examples: Placed, tokenizer: Any, seq_len: int) -> None:
    """Any corpus has stray characters that T5 lacks. Those in most answers are part of the task."""
    if cut := [place for place, example in examples if len(example["inputs"]) == seq_len]:
        log.warning(f"{len(cut):,} prompts are cut at data.seq_len={seq_len}, as {cut[0]} is.")
    unknown = tokenizer.unk_token_id
    if unknown in (None, tokenizer.eos_token_id):
        return
    for key, name in (("inputs", "prompts"), ("labels", "completions")):
        if lost := [place for place, example in examples if unknown in example[key]]:
            problem = (
                f"{len(lost):,} of {len(examples):,} {name} have characters that the tokenizer "
                f"turns into {tokenizer.unk_token}, as at {lost[0]}."
            )
            if key == "labels" and 2 * len(lost) > len(examples):
                raise UsageError(f"{problem} Replace them, or use a model that knows them.")
            log.warning(problem)


def _tokens(tokens: Any) -> np.ndarray:
    if not len(tokens):
        raise ValueError("it has a text with no tokens. Fill it in, or remove the line")
    return np.array(tokens, np.int32)


def _as_array(record: Record) -> np.ndarray:
    return np.frombuffer(json.dumps(record, default=str).encode(), np.uint8)


def _read(
    files: list[Path], encodings: list[str], encode: Callable[[Record], Example], seq_len: int
) -> Placed:
    """Leaves out what is too long: cut short, two answers could be equal, or a question lost."""
    examples, long = [], []
    for file, encoding in zip(files, encodings, strict=True):
        for place, record in read_records(file, encoding):
            with blaming(where := f"{file}, {place}"):
                example = encode(record)
            if any(len(array) > seq_len for key, array in example.items() if key != "record"):
                long.append(where)
            else:
                examples.append((where, example))
    if long:
        problem = f"{len(long):,} examples are longer than data.seq_len={seq_len}, as {long[0]} is."
        if not examples:
            raise UsageError(f"{problem} No other is left. Raise data.seq_len.")
        log.warning(f"{problem} They are left out.")
    if not examples:
        raise UsageError(f"{files[0]} is empty. Give it one JSON object a line.")
    return examples


def _hold_out(examples: Placed, learnt: dict[str, Any], fraction: float) -> dict[str, Placed]:
    """Holds out whole prompts, so that one with several answers is on one side only."""
    asked = {place: _prompt(example).tobytes() for place, example in examples}
    places = {prompt: Path(place).name for place, prompt in asked.items()}
    keys, labels = sets.example_keys(list(places)), np.zeros(len(places), int)
    mask = sets.hold_out(labels, keys, list(places.values()), learnt, fraction)
    is_held = dict(zip(places, mask, strict=True))
    divided: dict[str, Placed] = {"train": [], "eval": []}
    for place, example in examples:
        divided["eval" if is_held[asked[place]] else "train"].append((place, example))
    return divided


def _prompt(example: Example) -> np.ndarray:
    is_pair = "rejected_inputs" in example
    return example["inputs"][: np.argmax(example["labels"] != IGNORED) if is_pair else None]
