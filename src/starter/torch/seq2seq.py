"""An encoder-decoder from transformers, such as T5 or BART, scored on the text that it writes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt

from starter.data.conversations import load_tokenizer
from starter.data.prompts import IGNORED, records
from starter.torch.generation import generate, prepare_to_generate
from starter.torch.hf_export import export_hf
from trainkeel import UsageError
from trainkeel.backends.torch import Descent, LossTask
from trainkeel.data import Batch
from trainkeel.engine import LiveRun
from trainkeel.stats import Accuracy, Loss, Stat, Stats, Text
from trainkeel.task import Setup, State

CHRF_ORDERS, CHRF_BETA = 6, 2


@dataclass
class ChrF(Stat):
    """The F-score of character n-grams (Popović, 2015), from 0 to 100, over the whole set.

    A mean of batches' scores would depend on the batch size. Sums of counts don't.
    """

    counts: Any  # [written, expected or matched n-grams; n - 1]
    better = "max"

    @classmethod
    def of(cls, pairs: list[tuple[str, str]]) -> "ChrF":
        counts = np.zeros((3, CHRF_ORDERS), np.int64)
        for pair in pairs:
            for n in range(1, CHRF_ORDERS + 1):
                written, expected = (_ngrams("".join(text.split()), n) for text in pair)
                if expected:
                    counts[:, n - 1] += [c.total() for c in (written, expected, written & expected)]
        return cls(counts)

    def compute(self) -> float:
        written, expected, matched = self.counts[:, self.counts[:2].all(0)]
        if not matched.any():
            return 0.0
        precision, recall = (matched / written).mean(), (matched / expected).mean()
        return 100 * (1 + CHRF_BETA**2) * precision * recall / (CHRF_BETA**2 * precision + recall)


class Seq2Seq(LossTask):
    def __init__(
        self, setup: Setup, tokenizer: str, max_new_tokens: PositiveInt, num_beams: PositiveInt
    ) -> None:
        setup.data.require("inputs", "labels", "record", hint="Use data=seq2seq.")
        super().__init__(setup)
        self.tokenizer = load_tokenizer("task.tokenizer", tokenizer)
        self.search = {"max_new_tokens": max_new_tokens, "num_beams": num_beams, "do_sample": False}

    def init(self, rng: torch.Generator) -> State:
        model = self.setup.model()
        if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise UsageError(
                "task=seq2seq needs an encoder-decoder, such as model.name=google-t5/t5-small. "
                "For a causal model, use experiment=lora."
            )
        if self.setup.precision == "bf16":  # on CUDA, its own loss would take a softmax in bf16
            model.get_output_embeddings().register_forward_hook(_in_float32)
        model = prepare_to_generate(model, self.setup)
        return {"model": model, "optimizer": Descent(model, self.setup)}

    def loss(self, model: Any, batch: Batch) -> Stats:
        """Returns the model's own loss, weighted by the number of tokens that it is the mean of."""
        inputs, is_real = batch["inputs"], batch["mask"] > 0
        # Rows that are all padding keep their labels, since a mean of none would be NaN.
        labels = batch["labels"].where(is_real[:, None] | ~is_real.any(), IGNORED)
        count = ((labels != IGNORED) & is_real[:, None]).sum()
        output = model(
            input_ids=inputs.clamp(min=0),
            attention_mask=(inputs != IGNORED).long(),
            labels=labels,
            use_cache=False,
        )
        return {"loss": Loss(output.loss.float() * count, count.float())}

    @torch.compiler.disable
    def metrics(self, model: Any, batch: Batch) -> Stats:
        tokens = generate(model, batch["inputs"], self.tokenizer, self.setup, **self.search)
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        rows, mask = records(batch), batch["mask"]
        pairs = [(text, row["completion"]) for text, row in zip(texts, rows, strict=True)]
        is_exact = [written.split() == expected.split() for written, expected in pairs]
        return self.loss(model, batch) | {
            "exact_match": Accuracy.of(mask.new_tensor(is_exact), mask),
            "chrf": ChrF.of(
                [pair for pair, real in zip(pairs, mask.tolist(), strict=True) if real]
            ),
            "sample": Text(
                "Prompt: {}\nAnswer: {}\nExpected: {}".format(rows[0]["prompt"], *pairs[0])
            ),
        }

    def on_finish(self, run: LiveRun) -> None:
        export_hf(run)


def _in_float32(_head: Any, _inputs: Any, logits: torch.Tensor) -> torch.Tensor:
    return logits.float()


def _ngrams(text: str, n: int) -> Counter[str]:
    return Counter(text[start : start + n] for start in range(len(text) - n + 1))
