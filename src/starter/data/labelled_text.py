"""A table of texts and their labels, as tokens that are padded by batch."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt
from transformers import AutoTokenizer, PreTrainedConfig

from starter.shapes import in_order_of
from trainkeel import UsageError
from trainkeel.base.wire import digest
from trainkeel.data import Batch, Data
from trainkeel.data.readers import sets
from trainkeel.data.readers.coding import Coding
from trainkeel.data.readers.sheet import Sheet

log = logging.getLogger(__name__)


@dataclass
class Texts:
    """Each example has its `text`, its tokens as `inputs`, and in a labelled file its `label`."""

    examples: list[dict[str, Any]]
    pad_id: int
    uses_rng = False  # so it may be read beside the steps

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
        if "token_type_ids" in examples[0]:
            batch["token_type_ids"] = types = np.zeros_like(inputs)
            types[is_token] = np.concatenate([example["token_type_ids"] for example in examples])
        if "label" in examples[0]:
            batch["label"] = np.array([example["label"] for example in examples])
        return batch | {"text": [example["text"] for example in examples]}

    def fingerprint(self) -> str:
        return digest([self.examples, self.pad_id])


def labelled_text(
    path: str | list[str],
    tokenizer: str,
    text: str | int = "text",
    label: str | int = "label",
    eval_path: str | list[str] | None = None,
    eval_fraction: float = 0.1,
    test_path: str | None = None,
    test_fraction: float = 0.1,
    max_length: PositiveInt = 128,
    ignore_case: bool | None = None,
    encoding: str | None = None,
    derived: dict[str, Any] | None = None,
    predict_path: str | None = None,
    header: Literal["auto"] | bool = "auto",
    quoting: Literal["auto"] | bool = "auto",
    missing: Literal["refuse", "drop", "fill"] = "refuse",
    previous: dict[str, Any] | None = None,
) -> Data:
    stored = derived, previous
    coding = Coding(stored, encoding, label, header, quoting, missing, ignore_case, text=text)
    learnt, coder = coding.learnt, _tokenizer(tokenizer, max_length)

    def examples(sheet: Sheet) -> list[dict[str, Any]]:
        found = _tokenized(sheet, learnt["columns"][0], coder, max_length)
        if predict_path:
            return found
        return [e | {"label": n} for e, n in zip(found, coding.labels(sheet).tolist(), strict=True)]

    if predict_path:
        return Data(None, Texts(examples(coding.read_input(predict_path)), coder.pad_token_id))

    files = coding.file_sets(path, eval_path)
    if test_path:
        files["test"] = list(sets.files_under(sets.existing("data.test_path", test_path)))
        sets.record_division([], files["test"], learnt)
        files["train"] = sets.without(files["train"], files["test"])
        if "eval" in files and not learnt.get("released"):  # the final set can't choose a step
            if others := sets.without(files.pop("eval"), files["test"]):
                files["eval"] = others
            elif eval_path:
                raise UsageError("data.eval_path is data.test_path. Leave one of them out.")
        if not files["train"]:
            raise UsageError("data.test_path is all of data.path, so it would be trained on.")
    sheet = coding.read(files.pop("train"))
    if "class_names" not in learnt:  # a head that is kept has an order of its own
        coding.labels(sheet)
        head = PreTrainedConfig.get_config_dict(tokenizer)[0].get("id2label") or {}
        learnt["class_names"] = in_order_of(head, learnt["class_names"])
    rest, rows = examples(sheet), sheet.rows
    found, left = {name: examples(coding.read(some)) for name, some in files.items()}, 1.0
    # eval.py may be given a test file, and the rows that the run held out then stay out.
    keeps_test = "test" not in files or learnt.get("test_split", {}).get("eval")
    fractions = {"test": test_fraction if keeps_test else 0}
    fractions["eval"] = 0 if "eval" in files else eval_fraction
    if sum(fractions.values()) >= 1:
        raise UsageError("data.eval_fraction and data.test_fraction must add up to less than 1.")
    for name, fraction in fractions.items():
        labels = np.array([example["label"] for example in rest])
        held = sets.hold_out(labels, _keys(rest), rows, learnt, fraction / left, name=name)
        if held.any():
            found.setdefault(name, [rest[i] for i in np.flatnonzero(held)])
        rest, rows = [rest[i] for i in np.flatnonzero(~held)], rows[~held]
        left -= fraction  # both fractions are of the whole file
    sets.check_not_moved(*map(_keys, [rest, *found.values()]), learnt=learnt)
    sources = {name: Texts(some, coder.pad_token_id) for name, some in found.items()}
    train, names = Texts(rest, coder.pad_token_id), learnt["class_names"]
    return Data(train, sources.pop("eval", None), len(names), sources, names, learnt)


def _keys(examples: list[dict[str, Any]]) -> np.ndarray:
    return sets.example_keys([example["text"] for example in examples])


def _tokenizer(name: str, max_length: int) -> Any:
    try:
        coder = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Can't load the tokenizer of {name}: {str(error).splitlines()[0]} Set model.name to "
            "a model on the Hugging Face Hub, or a folder that save_pretrained wrote."
        ) from None
    if coder.pad_token_id is None:  # any will do, as the task masks it
        coder.pad_token = coder.eos_token or coder.convert_ids_to_tokens(0)
    if max_length > coder.model_max_length:
        raise UsageError(f"{name} takes {coder.model_max_length} tokens. Lower data.max_length.")
    return coder


def _tokenized(sheet: Sheet, column: str, coder: Any, max_length: int) -> list[dict[str, Any]]:
    texts = ["" if cell is None else str(cell) for cell in sheet.columns[column].to_pylist()]
    if not any(texts):
        raise UsageError(f"{sheet.path}: the column {column!r} (data.text) has no texts.")
    if "" in texts:
        log.warning(f"{sheet.at(column, texts.index(''))}, is empty. It is kept as an example.")
    tokens = coder(texts, truncation=True, max_length=max_length)
    if cut := sum(bool(encoded.overflowing) for encoded in tokens.encodings):
        log.info(f"{sheet.path}: {cut:,} texts are cut to data.max_length={max_length} tokens.")
    found = [{"text": t, "inputs": ids} for t, ids in zip(texts, tokens["input_ids"], strict=True)]
    if any(map(any, types := tokens.get("token_type_ids", []))):  # XLNet marks its <cls> so
        return [each | {"token_type_ids": ids} for each, ids in zip(found, types, strict=True)]
    return found
