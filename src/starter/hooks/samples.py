"""Text that a language model writes, to read as it trains."""

import logging
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from trainkeel import UsageError
from trainkeel.data.readers.text import Bytes, Tokenizer
from trainkeel.engine import LiveRun

log = logging.getLogger(__name__)


class Samples:
    changes_training = False

    def __init__(
        self,
        prompt: str = "\n",
        tokens: PositiveInt = 200,
        temperature: NonNegativeFloat = 0.8,
        tokenizer: str | None = None,
    ) -> None:
        self.coder = Tokenizer(tokenizer) if tokenizer else Bytes()
        self.prompt = [int(token) for part in self.coder.encode([prompt or ""]) for token in part]
        self.tokens, self.temperature = tokens, temperature
        if not self.prompt:
            raise UsageError("hooks.samples.prompt has no tokens. Give it some text.")

    def on_start(self, run: LiveRun) -> None:
        if not hasattr(run.task, "logits_at"):
            raise UsageError("hooks=samples needs task=language_model.")
        if max(self.prompt) >= (run.task.setup.data.num_classes or np.inf):
            raise UsageError(
                "hooks.samples.prompt has a token that the model doesn't. Set "
                "hooks.samples.tokenizer to the one that made the data."
            )

    def after_evaluation(self, run: LiveRun, metrics: dict[str, Any]) -> None:
        """Every rank writes the same text, since a sharded model needs them all."""
        data, tokens = run.task.setup.data, list(self.prompt)
        context = data.input_shape[0]
        for _ in range(self.tokens):
            window = tokens[-context:]
            # Padding gives JAX one shape to compile, and a causal model doesn't look at it.
            row = np.pad(np.array(window, np.int32), (0, context - len(window)))
            logits = run.task.logits_at(run.state, row[None], len(window) - 1)[0]
            logits = logits[: data.num_classes]  # the model's vocabulary may be padded
            # The largest of the logits plus Gumbel noise is a draw from their softmax.
            noise = self.temperature * np.random.gumbel(size=len(logits))
            tokens.append(int(np.argmax(logits + noise)))
        is_text = isinstance(self.coder, Tokenizer) or data.num_classes == self.coder.size
        text = self.coder.decode(tokens) if is_text else " ".join(map(str, tokens))
        run.log({"samples": text})
        log.info(f"Sample at step {run.step}:\n{_printable(text)}")


def _printable(text: str) -> str:
    """An untrained model writes control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
