"""A language model from transformers, for task=language_model."""

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from trainkeel import UsageError


def causal_lm(name: str, input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """The model itself, with no wrapper, so that the export has the names transformers expects."""
    if len(input_shape) != 1:
        raise UsageError(f"model=pretrained needs tokens, not {input_shape}. Try data=text.")
    logging.disable_progress_bar()
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise UsageError(f"Can't load model.name={name}: {str(error).splitlines()[0]}") from None
    longest = getattr(model.config, "max_position_embeddings", None) or input_shape[0]
    if input_shape[0] > longest:
        raise UsageError(f"{name} takes {longest} tokens at most. Lower data.seq_len.")
    if num_classes > model.get_input_embeddings().num_embeddings:
        raise UsageError(f"The data has tokens that {name} doesn't know. Check data.tokenizer.")
    model.config.use_cache = False
    model.register_forward_hook(lambda _model, _inputs, output: output.logits)
    return model.train()  # it is loaded with dropout off
