"""A chat model's answers to the first prompts of the eval set, to read as it trains."""

import logging
from typing import Any

import numpy as np
from pydantic import PositiveInt

from starter.data.conversations import load_tokenizer
from trainkeel import UsageError
from trainkeel.engine import LiveRun

log = logging.getLogger(__name__)

LENGTH_STEP = 16  # rows are padded to a multiple, so that JAX compiles for few lengths


class Answers:
    changes_training = False

    def __init__(self, tokenizer: str, count: PositiveInt = 2, tokens: PositiveInt = 32) -> None:
        self.tokenizer = load_tokenizer("hooks.answers.tokenizer", tokenizer)
        self.count, self.tokens = count, tokens
        self.special = {n for n, t in self.tokenizer.added_tokens_decoder.items() if t.special}

    def on_start(self, run: LiveRun) -> None:
        if not (hasattr(run.task, "logits_at") and "weights" in run.task.setup.data.shapes):
            raise UsageError("hooks=answers needs task=language_model and data=chat.")

    def after_evaluation(self, run: LiveRun, metrics: dict[str, Any]) -> None:
        """Every rank writes the same answers, since a sharded model needs them all."""
        source = next(iter(run.eval_sets.values()))
        for index in range(min(self.count, len(source))):
            example = source[index]
            positions = example.get("positions", np.arange(len(example["inputs"])))
            first = int(np.argmax(example["weights"] > 0))
            goes_on = ((example["weights"] > 0) & (positions > 0))[first + 1 :]
            length = 1 + int(np.argmin(np.append(goes_on, False)))
            prompt = example["inputs"][first - positions[first] : first + 1].tolist()
            expected = example["targets"][first:][:length].tolist()
            stops = [self.tokenizer.eos_token_id, *[n for n in expected if n in self.special][-1:]]
            parts = prompt, self._answer(run, prompt, stops), expected
            texts = [self.tokenizer.decode(p, skip_special_tokens=True).strip() for p in parts]
            text = "Prompt: {}\nAnswer: {}\nExpected: {}".format(*texts)
            run.log({f"answers/{index}": text})
            # An untrained model writes control characters, which a terminal would obey.
            log.info("".join(c if c.isprintable() or c == "\n" else "?" for c in text))

    def _answer(self, run: LiveRun, prompt: list[int], stops: list[int]) -> list[int]:
        """Returns the likeliest token each time, until one ends the turn."""
        tokens, context = list(prompt), run.task.setup.data.input_shape[0] or np.inf
        while len(tokens) < len(prompt) + self.tokens and len(tokens) <= context:
            padding = int(min(-len(tokens) % LENGTH_STEP, context - len(tokens)))
            row = np.pad(np.array(tokens, np.int32), (0, padding))
            token = int(np.argmax(run.task.logits_at(run.state, row[None], len(tokens) - 1)[0]))
            if token in stops:
                break
            tokens.append(token)
        return tokens[len(prompt) :]
