import torch
from torch import nn

from starter.shapes import MOST_CLASSES_IN_CONFUSION, check_labelled, check_logits
from trainkeel.backends.torch import LossTask
from trainkeel.data import Batch
from trainkeel.stats import Accuracy, Confusion, Loss, Predictions, Stats
from trainkeel.task import Setup


class Classify(LossTask):
    def __init__(self, setup: Setup) -> None:
        check_labelled(setup.data)
        super().__init__(setup)

    def loss(self, model: nn.Module, batch: Batch) -> Stats:
        return {"loss": self._cross_entropy(self.logits(model, batch), batch)}

    def metrics(self, model: nn.Module, batch: Batch) -> Stats:
        logits, labels, mask = self.logits(model, batch), batch["label"].long(), batch["mask"]
        predicted, classes = logits.argmax(-1), logits.shape[-1]
        stats = {
            "loss": self._cross_entropy(logits, batch),
            "accuracy": Accuracy.of(predicted == labels, mask),
            "label": Predictions(labels, mask),
            "prediction": Predictions(predicted, mask),
            "probability": Predictions(logits.softmax(-1).amax(-1), mask),
        }
        if classes <= MOST_CLASSES_IN_CONFUSION:
            counts = mask.new_zeros(classes, classes)
            stats["confusion"] = Confusion(
                counts.index_put_((labels, predicted), mask, accumulate=True)
            )
        return stats

    def logits(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        inputs = batch["inputs"]
        # Pixels travel as bytes.
        logits = model(inputs.float().div_(255) if inputs.dtype == torch.uint8 else _wide(inputs))
        check_logits(logits.shape, batch["label"].shape)
        return _wide(logits)

    def _cross_entropy(self, logits: torch.Tensor, batch: Batch) -> Loss:
        losses = nn.functional.cross_entropy(logits, batch["label"].long(), reduction="none")
        return Loss.of(losses, batch["mask"])


def _wide(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype == torch.float64 else values.float()
