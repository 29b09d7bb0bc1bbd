"""FSDP, for models as people write them."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trainkeel.backends.torch import sync
from trainkeel.backends.torch.distributed import device


def shard(model: nn.Module) -> None:
    """Each member of a ModuleList is gathered on its own, and the rest of the model as one."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    units = [*_separate_blocks(model), model]
    replicated: set[nn.Parameter] = set()
    for unit in units:  # each moves to the device in turn
        replicated |= _unshardable(unit, replicated)
        root: Any = fully_shard(
            unit, mesh=sync.mesh(), reshard_after_forward=True, ignored_params=replicated
        )
    model.to(device())
    root.set_reduce_scatter_unused_params(True)  # else ranks that take other branches disagree
    watched: set[nn.Module] = set()
    for number, unit in enumerate(units):
        slots = [
            (module, name, param)
            for module in unit.modules()
            for name, param in module.named_parameters(recurse=False)
            if module not in watched and sync.is_sharded(param)
        ]
        watched.update(unit.modules())
        hook = functools.partial(_watch, number, slots, set())
        unit.register_forward_hook(torch.compiler.disable(hook), prepend=True)


def _watch(number: int, slots: list[Any], hooked: set[int], *_: Any) -> None:
    """Runs at the end of a unit's forward pass, while its parameters are the gathered copies."""
    sync.Ranks.note_gathering(number)
    for module, name, sharded in slots:
        gathered = getattr(module, name)
        sharded.requires_grad = gathered.requires_grad  # the forward pass may have changed it
        if gathered.requires_grad and id(gathered) not in hooked:
            hooked.add(id(gathered))
            gathered.register_post_accumulate_grad_hook(functools.partial(_note_use, sharded))
        if not hasattr(sharded, sync.GOT_GRADIENT):
            setattr(sharded, sync.GOT_GRADIENT, False)


def _note_use(sharded: nn.Parameter, _: Any) -> None:
    setattr(sharded, sync.GOT_GRADIENT, True)


def _unshardable(unit: nn.Module, known: set[nn.Parameter]) -> set[nn.Parameter]:
    """FSDP takes no scalars, sparse gradients or complex numbers, and one dtype in a unit."""
    params = [p for p in unit.parameters() if not sync.is_sharded(p) and p not in known]
    odd = {p for p in params if p.ndim == 0 or p.is_complex()}
    embeddings = (m for m in unit.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    odd.update(module.weight for module in embeddings if module.sparse)
    sizes: Counter[torch.dtype] = Counter()
    floats = [p for p in params if p not in odd and p.is_floating_point()]
    for param in floats:
        sizes[param.dtype] += param.nbytes
    return odd | {p for p in floats if p.dtype != sizes.most_common(1)[0][0]}


def _separate_blocks(model: nn.Module) -> list[nn.Module]:
    """A block with a weight that is tied to one outside it stays with the rest of the model."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for part in module.modules() for p in part.parameters(recurse=False))

    everywhere, blocks = uses(model), list(dict.fromkeys(_blocks(model)))
    return [block for block in blocks if uses(block).items() <= everywhere.items()]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and not is_container:
            if next(child.parameters(), None) is not None:
                yield child
        else:
            yield from _blocks(child)
