"""Direct preference optimization (Rafailov et al., 2023), with its original sigmoid loss."""

from typing import Any

import torch
from pydantic import PositiveFloat
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

from starter.data.prompts import IGNORED
from starter.torch.policy import PolicyTask, log_probs
from trainkeel.data import Batch
from trainkeel.stats import Accuracy, Loss, Mean, Stats
from trainkeel.task import Setup


class DPO(PolicyTask):
    def __init__(self, setup: Setup, beta: PositiveFloat) -> None:
        setup.data.require("inputs", "rejected_inputs", hint="Use data=preferences.")
        super().__init__(setup)
        self.beta = beta

    def loss(self, model: Any, batch: Batch) -> Stats:
        """An answer's reward is beta times the log of how much likelier the model has made it."""
        inputs, labels = (
            pad_sequence([*batch[key], *batch[f"rejected_{key}"]], True, IGNORED)
            for key in ("inputs", "labels")
        )
        with torch.no_grad():
            before, _ = log_probs(self.reference, inputs, labels)
        now, aux_loss = log_probs(model, inputs, labels)
        chosen, rejected = self.beta * (now - before).sum(1).view(2, -1)
        mask = batch["mask"]
        return {
            "loss": Loss.of(aux_loss - logsigmoid(chosen - rejected), mask),
            "accuracy": Accuracy.of(chosen > rejected, mask),
            "chosen_reward": Mean.of(chosen, mask),
            "rejected_reward": Mean.of(rejected, mask),
        }
