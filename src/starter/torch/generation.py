"""Text from a transformers model during a run, through its own `generate` and key-value cache."""

from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from trainkeel.backends.torch import autocast, prepare
from trainkeel.task import Setup


def prepare_to_generate(model: Any, setup: Setup) -> Any:
    """As `prepare`. Under FSDP, `generate` then gathers the weights as a forward pass does."""
    model = prepare(model, setup)
    register_fsdp_forward_method(model, "generate")
    return model


@torch.compiler.disable
def generate(
    model: Any, prompts: torch.Tensor, tokenizer: Any, setup: Setup, **options: Any
) -> list[list[int]]:
    """Returns each row's new tokens, with the one that ended it. Every rank must call it.

    `prompts` are padded on the right with negative numbers. `options` go to `model.generate`.
    """
    if not model.config.is_encoder_decoder:  # it continues from the last column, so pad the left
        prompts = prompts.gather(1, (prompts >= 0).int().argsort(dim=1, stable=True))
    if getattr(model.config, "output_router_logits", False):  # its loss fails beside a cache
        options["output_router_logits"] = False
    own = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None}
    with torch.compiler.set_stance("force_eager"), autocast(setup):  # each length is a new shape
        rows = model.generate(
            input_ids=prompts.clamp(min=0),
            attention_mask=(prompts >= 0).long(),
            eos_token_id=sorted(stops) or None,
            pad_token_id=min(stops, default=0),
            use_cache=True,
            synced_gpus=isinstance(model, FSDPModule),  # so that ranks make equally many passes
            **options,
        )
    start = 1 if model.config.is_encoder_decoder else prompts.shape[1]
    return [_until(stops, row) for row in rows[:, start:].tolist()]


def _until(stops: set[int], tokens: list[int]) -> list[int]:
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stops), None)]
