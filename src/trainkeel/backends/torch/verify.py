"""For `train.verify_every`: taking a step back, and checksums of what it has computed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy

import torch
from torch import nn

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.distributed import device
from trainkeel.backends.torch.snapshot import Layout
from trainkeel.backends.torch.state import named_tensors, optimizers, put_together, take_apart
from trainkeel.engine.runtime import LAST_STAGE, Checksum
from trainkeel.task import State

_INTEGERS = {1: torch.uint8, 2: torch.int16}


def snapshot(state: State) -> Callable[[State], State]:
    """The copy stays on the device, since one on the host would take longer than the step."""
    (tensors, skeleton), entries = take_apart(state), dict(state)
    copies, skeleton = (
        {name: sync.unexpanded(t).clone() for name, t in tensors.items()},
        deepcopy(skeleton),
    )
    layout = Layout(entry for entry in state.values() if isinstance(entry, nn.Module))
    leaves = [tensor for tensor in named_tensors(state).values() if tensor.is_leaf]
    gradients = [None if leaf.grad is None else leaf.grad.clone() for leaf in leaves]
    # No state_dict has an optimizer's own attributes, or drops a group that the step has added.
    own = [each for o in optimizers(state).values() for each in (o, *getattr(o, "parts", ()))]
    attributes = [
        vars(o) | {"param_groups": copy(o.param_groups), "state": copy(o.state)} for o in own
    ]

    def restore(_: State) -> State:
        layout.restore()
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient
        for optimizer, values in zip(own, attributes, strict=True):
            vars(optimizer).update(values)
        for name, tensor in tensors.items():  # in place, as a checkpoint is loaded
            held = entries[name].detach() if isinstance(entries.get(name), torch.Tensor) else tensor
            sync.unexpanded(held).copy_(copies.pop(name))
        return put_together(entries, tensors, skeleton)

    return restore


@contextmanager
def gradient_checksums(state: State) -> Iterator[list[Checksum]]:
    names = {tensor: name for name, tensor in named_tensors(state).items()}
    sums: list[tuple[str, torch.Tensor]] = []
    found: list[Checksum] = []

    def note(param: torch.Tensor, grad: torch.Tensor | None = None) -> None:
        if (grad := param.grad if grad is None else grad) is not None:
            sums.append((f"gradient of {names.get(param, 'a parameter')}", _sum_of_bits(grad)))

    with ExitStack() as hooks:
        for param in names:
            if param.requires_grad and param.is_leaf and not sync.is_sharded(param):
                hooks.enter_context(param.register_post_accumulate_grad_hook(note))
        sync.Ranks.on_gathered_gradient = note
        hooks.callback(setattr, sync.Ranks, "on_gathered_gradient", None)
        yield found
    found += [each._replace(stage=stage) for stage, each in enumerate(_read(sums))]


def state_checksums(state: State) -> list[Checksum]:
    return _read([(name, _sum_of_bits(tensor)) for name, tensor in take_apart(state)[0].items()])


def _sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The sum wraps around, so any one flipped bit changes it. It doesn't wait for the device."""
    values = tensor.coalesce().values() if tensor.is_sparse else sync.local(tensor.detach())
    flat = values.resolve_conj().flatten().contiguous()
    words = flat.view(_INTEGERS.get(flat.itemsize, torch.int32)) if len(flat) else flat.int()
    return words.sum(dtype=torch.int32).to(device())


def _read(sums: list[tuple[str, torch.Tensor]]) -> list[Checksum]:
    values = torch.stack([value for _, value in sums]).tolist() if sums else []
    pairs = zip(sums, values, strict=True)
    return [Checksum(LAST_STAGE, str(device()), name, value) for (name, _), value in pairs]
