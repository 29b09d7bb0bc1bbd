"""Trials on a few made-up tokens, which show what a model does, whatever its architecture.

Call them on a model that isn't sharded or compiled yet.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from starter.shapes import NO_ISOLATION, are_close, check_isolation, trial_tokens
from trainkeel import UsageError
from trainkeel.backends.torch import in_mode


def is_transformers(model: nn.Module) -> bool:
    """Also true of peft's wrappers. It spares other models the import of transformers."""
    return hasattr(model, "can_generate")


def token_logits(model: nn.Module, tokens: torch.Tensor, positions: Any = None) -> torch.Tensor:
    """Calls a language model. Where `positions` is 0, a new document starts."""
    if is_transformers(model):  # it isolates documents only if it has no cache and no mask
        given = {} if positions is None else {"position_ids": positions.long()}
        output = model(input_ids=tokens.long(), use_cache=False, **given)
    else:
        output = model(tokens) if positions is None else model(tokens, positions=positions)
    return getattr(output, "logits", output)


def check_causal(model: Any, vocabulary: int | None) -> None:
    """Refuses a model whose output at one position depends on later tokens."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise UsageError("This model is an encoder-decoder. Train it with experiment=seq2seq.")
    tokens = _on_device(model, trial_tokens(vocabulary))
    half = tokens.shape[1] // 2
    logits, is_used = dependence(model, tokens, lambda: token_logits(model, tokens)[:, :half])
    with in_mode(model, False), torch.no_grad():
        alone = token_logits(model, tokens[:, :half])
    if is_used[:, half:].any() or not are_same(model, logits, alone):
        raise UsageError(
            "This model's output at one position depends on later tokens, so it would learn to "
            "copy them. Choose a causal model. An encoder, such as BERT, trains with "
            "experiment=text_classifier, or here with +model.config.is_decoder=true."
        )


def check_documents(model: nn.Module, vocabulary: int | None, length: int | None) -> None:
    """Refuses a model that lets one document of a row affect the next."""

    def logits(tokens: Any, positions: Any) -> Any:
        tokens = _on_device(model, tokens)
        positions = None if positions is None else _on_device(model, positions)
        half = tokens.shape[1] // 2
        with in_mode(model, False), torch.no_grad():
            values = token_logits(model, tokens, positions)
        if positions is not None:
            call = lambda: token_logits(model, tokens, positions)[:, half:]  # noqa: E731
            if dependence(model, tokens, call)[1][:, :half].any():
                raise UsageError(NO_ISOLATION)
        return values.float().cpu().numpy()

    check_isolation(logits, vocabulary, length, _is_precise(model))


def adds_to_loss(model: Any, vocabulary: int | None) -> bool:
    """Whether a model's own loss is more than the cross-entropy, as with a router's balancing."""
    tokens, extras = _on_device(model, trial_tokens(vocabulary)), []
    for labels in (tokens, tokens.flip(1)):
        devices = [] if tokens.is_cpu else [tokens.device]  # both get the same dropout
        with in_mode(model, True), torch.no_grad(), torch.random.fork_rng(devices):
            output = model(input_ids=tokens, labels=labels, use_cache=False)
        if getattr(output, "loss", None) is None:
            return False
        logits, loss = output.logits.float(), output.loss.item()
        rounding = 16 * torch.finfo(output.loss.dtype).eps * loss
        extras.append(loss - _cross_entropy(logits[:, :-1], labels[:, 1:]))
        unshifted = loss - _cross_entropy(logits, labels)  # as BART's decoder takes labels
        if min(abs(extras[-1]), abs(unshifted)) <= rounding:
            return False
    if abs(extras[0] - extras[1]) > 10 * rounding:
        raise UsageError(
            "This model's own loss isn't that of the next token, so task=language_model can't "
            "train it as transformers would. Write a task that calls it: see docs/tasks.md."
        )
    return True


def dependence(
    model: nn.Module, tokens: torch.Tensor, call: Callable[[], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `call()` in evaluation mode, and for each token whether that depends on it.

    It takes the gradient at the tokens' embeddings. That is exactly 0 where there is no path, so
    it shows a weak dependence, which rounding would hide in the values.
    """
    offsets: list[tuple[torch.Tensor, bool]] = []

    def add_offset(_: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        for transposed, ids in ((False, tokens), (True, tokens.T)):
            if args and output.shape[:-1] == ids.shape and torch.equal(args[0].long(), ids):
                offsets.append((torch.zeros_like(output, requires_grad=True), transposed))
                return output + offsets[-1][0]
        return output

    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    handles = [table.register_forward_hook(add_offset) for table in tables]
    with in_mode(model, False), torch.enable_grad():
        output = call().float()
    for handle in handles:
        handle.remove()
    sizes = torch.zeros_like(tokens, dtype=torch.float32)
    if offsets and output.requires_grad:
        direction = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
        inputs = [offset for offset, _ in offsets]
        gradients = torch.autograd.grad(output, inputs, direction, materialize_grads=True)
        for gradient, (_, transposed) in zip(gradients, offsets, strict=True):
            size = gradient.float().norm(dim=-1)
            sizes += size.T if transposed else size
    return output.detach(), sizes > 1e-6 * sizes.max()


def are_same(model: nn.Module, found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two of the model's outputs differ only by its rounding."""
    first, second = (values.float().cpu().numpy() for values in (found, expected))
    return are_close(first, second, _is_precise(model))


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """As transformers computes it. Along another axis, a large vocabulary rounds far worse."""
    return cross_entropy(logits.flatten(0, 1), labels.flatten()).item()


def _is_precise(model: nn.Module) -> bool:
    return all(param.element_size() >= 4 for param in model.parameters())


def _on_device(model: nn.Module, array: Any) -> torch.Tensor:
    return torch.as_tensor(array, device=next(model.parameters()).device).long()
