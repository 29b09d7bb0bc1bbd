"""A language model from transformers, for task=language_model."""

import logging

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from trainkeel import UsageError
from trainkeel.data.readers.text import Tokenizer

log = logging.getLogger(__name__)


def causal_lm(name: str, input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """The model itself, with no wrapper, so that the export has the names transformers expects."""
    if len(input_shape) != 1:
        raise UsageError(f"model=pretrained needs tokens, not {input_shape}. Try data=text.")
    disable_progress_bar()
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise UsageError(f"Can't load model.name={name}: {str(error).splitlines()[0]}") from None
    longest = getattr(model.config, "max_position_embeddings", None) or input_shape[0]
    if input_shape[0] > longest:
        raise UsageError(f"{name} takes {longest} tokens at most. Lower data.seq_len.")
    _check_vocabulary(name, model.get_input_embeddings().num_embeddings, num_classes)
    model.config.use_cache = False
    model.register_forward_hook(lambda _model, _inputs, output: output.logits)
    return model.train()  # it is loaded with dropout off


def _check_vocabulary(name: str, rows: int, tokens: int) -> None:
    """By its size. An embedding may have spare rows, so the model's own tokenizer decides."""
    if tokens > rows:
        raise UsageError(f"The data has tokens that {name} doesn't know. Check data.tokenizer.")
    if tokens == rows:
        return
    problem = f"The data's vocabulary has {tokens:,} tokens, but that of {name} has"
    try:
        own = Tokenizer(name).size
    except UsageError:  # it was saved without one
        log.warning(f"{problem} up to {rows:,}. Is data.tokenizer the model's own?")
        return
    if tokens != own:
        raise UsageError(f"{problem} {own:,}. Set data.tokenizer={name}.")
