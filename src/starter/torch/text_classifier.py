"""An encoder from transformers with a new head, and the task that gives it padded tokens."""

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification
from transformers.utils.logging import disable_progress_bar

from starter.torch.classify import Classify
from trainkeel import UsageError
from trainkeel.data import Batch


def encoder(name: str, num_classes: int) -> nn.Module:
    """The model itself, with no wrapper, so that the export has the names transformers expects."""
    disable_progress_bar()
    try:
        model = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=num_classes, ignore_mismatched_sizes=True, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        raise UsageError(
            f"Can't load model.name={name}: {str(error).splitlines()[0]} Give a model on the "
            "Hugging Face Hub, or a folder that save_pretrained wrote."
        ) from None
    return model.train()  # it is loaded with dropout off


class ClassifyText(Classify):
    def logits(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return model(batch["inputs"], attention_mask=batch["attention_mask"]).logits.float()
