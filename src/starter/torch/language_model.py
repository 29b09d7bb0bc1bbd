from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

from starter.shapes import check_logits, check_tokens
from starter.torch import probes
from starter.torch.hf_export import export_hf
from trainkeel.backends.torch import LossTask, autocast, in_mode, prepare
from trainkeel.data import Batch
from trainkeel.engine import LiveRun
from trainkeel.stats import Accuracy, Loss, Mean, Stats, Work
from trainkeel.task import Setup, State

IGNORED = -100  # transformers' label for a token that isn't learnt


class LanguageModel(LossTask):
    """Predicts `targets` from `inputs`. A token counts by its `weights`, where those are given.

    Where the batch has `positions`, each 0 among them starts a document that sees no other.
    """

    adds_to_loss = False  # whether the model's own loss has more terms than the cross-entropy

    def __init__(self, setup: Setup) -> None:
        check_tokens(setup.data)
        super().__init__(replace(setup, model=self._checked_model))
        self._build = setup.model

    def loss(self, model: nn.Module, batch: Batch) -> Stats:
        targets = batch["targets"].long()
        weights = batch["mask"][:, None] * batch.get("weights", torch.ones_like(targets))
        # A balancing loss depends on the batch, so an evaluation leaves it out.
        if has_extra := self.adds_to_loss and torch.is_grad_enabled():
            arguments = _with_labels(batch, weights)
            output = model(**arguments, use_cache=False)
            logits = output.logits[:, :-1].float()
        else:
            logits = probes.token_logits(model, batch["inputs"], batch.get("positions")).float()
        check_logits(logits.shape, targets.shape)
        losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        losses, tokens = losses.view(targets.shape), batch["mask"].sum() * targets.shape[1]
        stats: Stats = {
            "loss": Loss.of(losses, weights),
            "accuracy": Accuracy.of(logits.argmax(-1) == targets, weights),
            "work": Work(tokens, tokens * float(getattr(model, "flops_per_token", 0))),
        }
        if has_extra:
            plain, weight = Mean.of(losses, arguments["labels"][:, 1:] != IGNORED), weights.sum()
            extra = (output.loss - plain.total / plain.weight) * weight
            stats["loss"] = Loss(stats["loss"].total + extra, weight)
            stats["aux_loss"] = Mean(extra, weight)
        return stats

    def logits_at(self, state: State, tokens: np.ndarray, position: int) -> np.ndarray:
        """For the token after `position` in each row. Every rank must call it, with the same."""
        model = state["model"]
        rows = torch.as_tensor(tokens, device=next(model.parameters()).device)
        with in_mode(model, False), torch.no_grad(), autocast(self.setup):
            return probes.token_logits(model, rows)[:, position].float().cpu().numpy()

    def on_finish(self, run: LiveRun) -> None:
        export_hf(run, self._build)

    def _checked_model(self, **arguments: Any) -> nn.Module:
        model, setup, data = self._build(**arguments), self.setup, self.setup.data
        if setup.sharding == "replicated":  # to the device, as some kernels run only there
            model = prepare(model, replace(setup, compile=False, remat=False))
        if probes.is_transformers(model):
            probes.check_causal(model, data.num_classes)
            self.adds_to_loss = probes.adds_to_loss(model, data.num_classes)
        if "positions" in data.shapes:
            probes.check_documents(model, data.num_classes, data.shapes["positions"][0])
        return model


def _with_labels(batch: Batch, weights: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns the batch as a transformers model takes it, which is one token longer.

    No padding reaches a router's statistics. A microbatch of only padding gets one label and keeps
    its rows, since a mean of nothing is NaN. Its weight is still 0.
    """
    inputs, targets, learnt = batch["inputs"].long(), batch["targets"].long(), weights > 0
    places = torch.arange(inputs.shape[1] + 1, device=inputs.device)
    lengths = ((learnt | (targets != 0)) * places[1:]).amax(1, keepdim=True).clamp(min=1)
    learnt[0, 0] |= ~learnt.any()
    labels = pad(targets.where(learnt, IGNORED), (1, 0), value=IGNORED)
    if "positions" in batch:  # a mask would undo the isolation, so a row's start fills its end
        again = places % lengths
        positions = batch["positions"].long().gather(1, again)
        return {"input_ids": inputs.gather(1, again), "position_ids": positions, "labels": labels}
    tokens = pad(inputs, (0, 1)).scatter(1, lengths, targets.gather(1, lengths - 1))
    is_example = (batch["mask"] > 0) | ~batch["mask"].any()
    is_token = (places <= lengths) & is_example[:, None]
    return {"input_ids": tokens, "attention_mask": is_token.long(), "labels": labels}
