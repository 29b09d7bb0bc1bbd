"""Text from a transformers model during a run, through its own `generate` and key-value cache."""

from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from starter.shapes import trial_tokens
from starter.torch import probes
from trainkeel.backends.torch import autocast, in_mode, prepare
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
    prompts = prompts[:, (prompts >= 0).any(0)]
    if not model.config.is_encoder_decoder:  # it continues from the last column, so pad the left
        prompts = prompts.gather(1, (prompts >= 0).int().argsort(dim=1, stable=True))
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
            **options | _without_router_loss(model),
        )
    start = 1 if model.config.is_encoder_decoder else prompts.shape[1]
    return [_until(stops, row) for row in rows[:, start:].tolist()]


def ignores_padding(model: Any, vocabulary: int | None) -> bool:
    """Whether a decoder continues a padded prompt as it would alone. It mustn't be sharded yet."""
    tokens = torch.as_tensor(trial_tokens(vocabulary), device=model.device)
    mask, padding = torch.ones_like(tokens), tokens.shape[1] // 2
    mask[:, :padding] = 0
    with in_mode(model, False), torch.no_grad():
        output = model.generate(
            input_ids=tokens * mask,
            attention_mask=mask,
            max_new_tokens=2,
            pad_token_id=0,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
            **_without_router_loss(model),
        )
        alone = probes.token_logits(model, output.sequences[:, padding:-1])
    return probes.are_same(model, torch.stack(output.logits, 1), alone[:, -len(output.logits) :])


def _without_router_loss(model: Any) -> dict[str, bool]:
    """A balancing loss fails beside a cache."""
    is_on = getattr(model.config, "output_router_logits", False)
    return {"output_router_logits": False} if is_on else {}


def _until(stops: set[int], tokens: list[int]) -> list[int]:
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stops), None)]
