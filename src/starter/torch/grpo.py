"""Group relative policy optimization (Shao et al., 2024), with one update for each sampling.

A row of the batch is a prompt with its whole group of completions, so ranks and microbatches can
divide the rows. The samples come from the model that is updated, so there is no ratio to clip.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from starter.data.conversations import load_tokenizer
from starter.data.prompts import IGNORED, records
from starter.torch.generation import generate, ignores_padding
from starter.torch.policy import PolicyTask, log_probs
from trainkeel import UsageError
from trainkeel.data import Batch
from trainkeel.stats import Accuracy, Loss, Mean, Stats, Text
from trainkeel.task import Setup, State


class GRPO(PolicyTask):
    pads_prompts = True  # or else each is completed alone, as padding would change the samples

    def __init__(
        self,
        setup: Setup,
        tokenizer: str,
        reward: Callable[[str, dict[str, Any]], float],
        group_size: Annotated[int, Field(ge=2)],
        max_new_tokens: PositiveInt,
        temperature: PositiveFloat,
        beta: NonNegativeFloat,
    ) -> None:
        setup.data.require("inputs", "record", hint="Use data=prompts.")
        super().__init__(setup)
        self.tokenizer, self.reward = load_tokenizer("task.tokenizer", tokenizer), reward
        self.group_size, self.max_new_tokens = group_size, max_new_tokens
        self.temperature, self.beta, self.needs_reference = temperature, beta, beta > 0

    def init(self, rng: torch.Generator) -> State:
        state = super().init(rng)
        most = getattr(state["model"].config, "max_position_embeddings", None) or math.inf
        if (needed := self.setup.data.shapes["inputs"][0] + self.max_new_tokens) > most:
            raise UsageError(
                f"The model takes {most} tokens at most, but a prompt and its completion may have "
                f"{needed}. Lower data.seq_len or task.max_new_tokens."
            )
        return state

    def try_model(self, model: Any) -> None:
        super().try_model(model)
        with _without_preset_sampling(model):
            self.pads_prompts = ignores_padding(model, self.setup.data.num_classes)

    def train_step(self, state: State, batch: Batch, rng: torch.Generator) -> tuple[State, Stats]:
        """Samples with torch's RNG, which is seeded for each step."""
        model, size = state["model"], self.group_size
        options = {"do_sample": True, "temperature": self.temperature, "top_k": 0}
        completions, rewards, stats = self._complete(model, batch, size, **options)
        spread = rewards.std(1, keepdim=True) + 1e-4  # a group of equal rewards teaches nothing
        rollouts = _joined(batch["inputs"], completions)
        rollouts["advantages"] = (rewards - rewards.mean(1, keepdim=True)) / spread
        rollouts["mask"] = batch["mask"]
        return state, stats | state["optimizer"].step(partial(self.loss, model), rollouts)

    def loss(self, model: Any, batch: Batch) -> Stats:
        """Returns the mean over all tokens of the completions, so a long one isn't discounted."""
        inputs, labels = batch["inputs"].flatten(0, 1), batch["labels"].flatten(0, 1)
        mask = batch["mask"].repeat_interleave(self.group_size)
        weights, stats = mask[:, None] * (labels[:, 1:] != IGNORED), {}
        now, aux_loss = log_probs(model, inputs, labels, self.temperature)
        losses = aux_loss - batch["advantages"].view(-1, 1) * (now - now.detach()).exp()
        if self.beta:
            with torch.no_grad():
                before, _ = log_probs(self.reference, inputs, labels, self.temperature)
            kl = (before - now).expm1() - (before - now)
            losses, stats["kl"] = losses + self.beta * kl, Mean.of(kl, weights)
        return {"loss": Loss.of(losses, weights), **stats}

    def eval_step(self, model: Any, batch: Batch) -> Stats:
        """Takes the likeliest token each time, so that the result doesn't depend on the batches."""
        return self._complete(model, batch, 1, do_sample=False)[2]

    def _complete(
        self, model: Any, batch: Batch, size: int, **options: Any
    ) -> tuple[list[list[int]], torch.Tensor, Stats]:
        """Returns `size` completions of each prompt, their rewards by prompt, and their stats."""
        prompts = batch["inputs"].repeat_interleave(size, 0)
        options["max_new_tokens"] = self.max_new_tokens
        completions = []
        with _without_preset_sampling(model):
            for rows in [prompts] if self.pads_prompts else prompts.split(size):
                completions += generate(model, rows, self.tokenizer, self.setup, **options)
        texts = self.tokenizer.batch_decode(completions, skip_special_tokens=True)
        asked = [record for record in records(batch) for _ in range(size)]
        mask = batch["mask"].repeat_interleave(size)
        rewards = mask.new_tensor(list(map(self._score, texts, asked)))
        stats = {
            "reward": Accuracy.of(rewards, mask),  # a mean of which more is better
            "length": Mean.of(mask.new_tensor(list(map(len, completions))), mask),
            "sample": Text(f"{asked[0]}\n{texts[0]}"),
        }
        return completions, rewards.view(-1, size), stats

    def _score(self, completion: str, record: dict[str, Any]) -> float:
        score = self.reward(completion, record)
        if not (isinstance(score, int | float | np.number | np.bool_) and math.isfinite(score)):
            raise UsageError(f"task.reward gave {score!r} for {completion!r}. Return a number.")
        return float(score)


def _joined(prompts: torch.Tensor, completions: list[list[int]]) -> Batch:
    """Returns inputs and labels, by prompt, member of its group, and position."""
    size, rows = len(completions) // len(prompts), []
    starts = [[token for token in row if token != IGNORED] for row in prompts.tolist()]
    for number, completion in enumerate(completions):
        start = starts[number // size]
        rows.append(torch.tensor([start + completion, [IGNORED] * len(start) + completion]).T)
    both = pad_sequence(rows, True, IGNORED).to(prompts.device).unflatten(0, (-1, size))
    return {"inputs": both[..., 0], "labels": both[..., 1]}


@contextmanager
def _without_preset_sampling(model: Any) -> Iterator[None]:
    """A model's own top_p or penalties would sample another distribution than the loss assumes."""
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    preset = base.generation_config
    base.generation_config = GenerationConfig(eos_token_id=preset.eos_token_id)
    try:
        yield
    finally:
        base.generation_config = preset
