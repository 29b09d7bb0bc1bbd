"""A classifier from transformers, and the task that gives it padded tokens."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad
from transformers import AutoModelForSequenceClassification

from starter.shapes import in_order_of, trial_tokens
from starter.torch import probes
from starter.torch.classify import Classify
from starter.torch.hf_export import export_hf
from starter.torch.pretrained import DType, load_config, load_model, merged
from trainkeel import UsageError
from trainkeel.backends.torch import in_mode
from trainkeel.data import Batch
from trainkeel.engine import LiveRun
from trainkeel.task import Setup

log = logging.getLogger(__name__)


def encoder(
    name: str | None,
    num_classes: int,
    dtype: DType = "float32",
    config: dict[str, Any] | None = None,
    from_scratch: bool = False,
) -> nn.Module:
    """A head with `num_classes` outputs is kept, and any other is replaced."""
    settings = load_config(name, config or {}, from_scratch)
    settings.num_labels, settings.problem_type = num_classes, "single_label_classification"
    text = settings.get_text_config()
    if getattr(text, "pad_token_id", None) not in range(getattr(text, "vocab_size", 1)):
        # A decoder reads the last token that isn't this one, and no text ends with its start.
        start = getattr(text, "bos_token_id", None)
        text.pad_token_id = (_end_token(text) or 0) if start is None else start
    model = load_model(AutoModelForSequenceClassification, name, settings, dtype, from_scratch)
    return merged(model).requires_grad_() if hasattr(model, "peft_config") else model


class ClassifyText(Classify):
    """A text has the logits that it would have alone, whatever else is in its batch."""

    padding_side: str | None = "right"  # None if padding on either side changes the logits
    _misordered = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(replace(setup, model=partial(self._checked_model, setup)))

    def logits(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        given = {"input_ids": batch["inputs"], "attention_mask": batch["attention_mask"]}
        if "token_type_ids" in batch:
            given["token_type_ids"] = batch["token_type_ids"]
        if self.padding_side:
            return model(**_padded(model, given, self.padding_side)).logits.float()
        lengths = enumerate(batch["attention_mask"].sum(1).clamp(min=1).tolist())
        texts = [{k: rows[None, row, :n] for k, rows in given.items()} for row, n in lengths]
        return torch.cat([model(**text).logits for text in texts]).float()

    def on_start(self, run: LiveRun) -> None:
        if self._misordered and run.step == 0:
            raise UsageError(
                "The model's head has the data's classes in another order. Set data.tokenizer to "
                "model.name, so that the data follows the id2label there."
            )

    def on_finish(self, run: LiveRun) -> None:
        export_hf(run, padding_side=self.padding_side)

    def _checked_model(self, setup: Setup, **arguments: Any) -> nn.Module:
        model = setup.model(**arguments)
        if not probes.is_transformers(model):
            return model
        if (names := setup.data.class_names) and len(names) == model.config.num_labels:
            self._misordered = in_order_of(model.config.id2label, names) != list(names)
            model.config.id2label = dict(enumerate(names))
            model.config.label2id = {name: number for number, name in enumerate(names)}
        self.padding_side = next((s for s in ("right", "left") if _ignores_padding(model, s)), None)
        if not self.padding_side:
            log.info("Padding changes this model's output, so it takes one text at a time.")
        return model


def _padded(model: Any, given: dict[str, torch.Tensor], side: str) -> dict[str, torch.Tensor]:
    """Takes rows that are padded on the right, and gives them the model's own padding token."""
    mask = given["attention_mask"]
    if probes.is_transformers(model):
        token = model.config.get_text_config().pad_token_id or 0
        given = given | {"input_ids": given["input_ids"].masked_fill(mask == 0, token)}
    if side == "right":
        return given
    places = torch.arange(mask.shape[1], device=mask.device)
    rolled = (places + mask.sum(1, keepdim=True)) % mask.shape[1]
    return {key: rows.gather(1, rolled) for key, rows in given.items()}


def _ignores_padding(model: Any, side: str) -> bool:
    config = model.config.get_text_config()
    tokens = torch.as_tensor(trial_tokens(getattr(config, "vocab_size", None)), device=model.device)
    tokens[tokens == config.pad_token_id] = int(config.pad_token_id == 0)
    if (end := _end_token(config)) is not None:  # an encoder-decoder reads its output there
        tokens[tokens == end], tokens[:, -1] = int(end == 0), end
    alone = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    given = _padded(model, {key: pad(rows, (0, 5)) for key, rows in alone.items()}, side)
    with in_mode(model, False), torch.no_grad():
        expected = model(**alone).logits
    found, is_used = probes.dependence(model, given["input_ids"], lambda: model(**given).logits)
    return (
        probes.are_same(model, found, expected) and not is_used[given["attention_mask"] == 0].any()
    )


def _end_token(config: Any) -> int | None:
    ids = getattr(config, "eos_token_id", None)
    return ids[0] if isinstance(ids, list) else ids
