"""A table of texts and their labels, as tokens that are padded by batch."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveInt
from transformers import AutoTokenizer

from trainkeel import UsageError
from trainkeel.base.wire import digest
from trainkeel.data import Batch, Data
from trainkeel.data.readers import cells
from trainkeel.data.readers.sets import example_keys, existing, hold_out, log_classes
from trainkeel.data.readers.sheet import Sheet, read_table

log = logging.getLogger(__name__)


@dataclass
class Texts:
    """Each example has its `text`, its tokens as `inputs`, and in a labelled file its `label`."""

    examples: list[dict[str, Any]]
    pad_id: int

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.examples[index]

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        lengths = np.array([len(example["inputs"]) for example in examples])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        inputs = np.full(is_token.shape, self.pad_id)
        inputs[is_token] = np.concatenate([example["inputs"] for example in examples])
        batch = {"inputs": inputs, "attention_mask": is_token.astype(int)}
        if "label" in examples[0]:
            batch["label"] = np.array([example["label"] for example in examples])
        return batch | {"text": [example["text"] for example in examples]}

    def fingerprint(self) -> str:
        return digest([self.examples, self.pad_id])


def labelled_text(
    path: str,
    tokenizer: str,
    text: str = "text",
    label: str = "label",
    eval_path: str | None = None,
    eval_fraction: float = 0.1,
    test_path: str | None = None,
    test_fraction: float = 0.1,
    max_length: PositiveInt = 128,
    ignore_case: bool | None = None,
    encoding: str | None = None,
    derived: dict[str, Any] | None = None,
    predict_path: str | None = None,
) -> Data:
    coder = _tokenizer(tokenizer, max_length)
    names: list[str] = list((derived or {}).get("class_names", []))

    def read(key: str, file: str) -> list[dict[str, Any]]:
        """The first labelled file decides the classes, unless a run already has."""
        sheet = read_table(existing(key, file), text, encoding)
        examples = _tokenized(sheet, sheet.find(text, "data.text"), coder, max_length)
        if predict_path:
            return examples
        column = sheet.find(label, "data.label")
        found, codes = cells.labels(sheet, column, ignore_case)
        if not names:
            names.extend(cells.in_order(found))
            log_classes(names)
        numbers = {name: number for number, name in enumerate(names)}
        for row, (example, code) in enumerate(zip(examples, codes, strict=True)):
            if found[code] not in numbers:
                raise UsageError(f"{sheet.at(column, row)}: training has no label {found[code]!r}.")
            example["label"] = numbers[found[code]]
        return examples

    if predict_path:
        return Data(train=None, eval=Texts(read("input", predict_path), coder.pad_token_id))

    rest, sets, left = read("data.path", path), {}, 1.0
    held = {"test": (test_path, test_fraction), "eval": (eval_path, eval_fraction)}
    for name, (file, fraction) in held.items():
        if file:
            sets[name] = read(f"data.{name}_path", file)
        elif fraction:
            rest, sets[name] = _split(rest, fraction / left, name)
            left -= fraction  # both fractions are of the whole file
    sources = {name: Texts(examples, coder.pad_token_id) for name, examples in sets.items()}
    train, evaluated = Texts(rest, coder.pad_token_id), sources.pop("eval", None)
    return Data(train, evaluated, len(names), sources, names, {"class_names": names})


def _tokenizer(name: str, max_length: int) -> Any:
    try:
        coder = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Can't load the tokenizer of {name}: {str(error).splitlines()[0]} Set model.name to "
            "a model on the Hugging Face Hub, or a folder that save_pretrained wrote."
        ) from None
    if coder.pad_token_id is None:
        raise UsageError(f"{name} has no padding token. Choose an encoder, such as DistilBERT.")
    if max_length > coder.model_max_length:
        raise UsageError(f"{name} takes {coder.model_max_length} tokens. Lower data.max_length.")
    return coder


def _tokenized(sheet: Sheet, column: str, coder: Any, max_length: int) -> list[dict[str, Any]]:
    texts = ["" if cell is None else str(cell) for cell in sheet.columns[column].to_pylist()]
    if "" in texts:
        log.warning(f"{sheet.at(column, texts.index(''))}, is empty. It is kept as an example.")
    tokens = coder(texts, truncation=True, max_length=max_length)
    if cut := sum(bool(encoded.overflowing) for encoded in tokens.encodings):
        log.info(f"{sheet.path}: {cut:,} texts are cut to data.max_length={max_length} tokens.")
    return [{"text": t, "inputs": ids} for t, ids in zip(texts, tokens["input_ids"], strict=True)]


def _split(examples: list[dict[str, Any]], fraction: float, name: str) -> tuple[list, list]:
    """What is left, and that fraction of each class."""
    if not 0 < fraction < 1:
        raise UsageError("data.eval_fraction and data.test_fraction must add up to less than 1.")
    labels, texts = np.array([e["label"] for e in examples]), [e["text"] for e in examples]
    held = hold_out(labels, example_keys(texts), range(len(texts)), {}, fraction, name=name)
    return [examples[i] for i in np.flatnonzero(~held)], [examples[i] for i in np.flatnonzero(held)]
