"""FSDP, for models as people write them."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainkeel.backends.torch import disk_offload, sync
from trainkeel.backends.torch.distributed import device
from trainkeel.base.errors import RunError
from trainkeel.base.tree import leaves, map_leaves

log = logging.getLogger(__name__)

# A smaller Sequential is gathered as one, so that its layers' weights can be read from outside it.
LARGE_SEQUENCE_BYTES = 16 * 2**20
LARGE_UNIT_BYTES = 256 * 2**20


def shard(model: nn.Module, mesh: Any) -> None:
    """Each block is gathered on its own, and the rest of the model as one."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    units, size = [*_separate_blocks(model), model], _bytes(model)
    replicated: set[nn.Parameter] = set()
    with disk_offload.sharding(model):
        for unit in units:  # each comes into memory, and moves to the device, in turn
            replicated |= _unshardable(unit, replicated)
            own = [p for p in unit.parameters() if not sync.is_sharded(p) and p not in replicated]
            _warn_if_large(unit, sum(param.nbytes for param in own), size)
            for param in own:  # FSDP takes no other layout
                param.data = param.data.contiguous()
            sync.Ranks.broadcast(own)  # the runtime does this for all that stays whole
            root: Any = fully_shard(
                unit, mesh=mesh, reshard_after_forward=True, ignored_params=replicated
            )
            disk_offload.release(own)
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
        hook = functools.partial(_track_use, number, slots, set())
        unit.register_forward_hook(torch.compiler.disable(hook), prepend=True)
        if device().type == "cpu":  # where gathering the next unit early overlaps with nothing
            unit.set_modules_to_backward_prefetch([unit])
        if unit is not model:
            unit.register_forward_hook(torch.compiler.disable(_without_views), prepend=True)


@contextmanager
def stepping(model: Any, sharded: list[Any]) -> Iterator[Callable[[bool, bool], None]]:
    """Yields a function to call before each backward pass, even one that won't run."""
    for param in sharded:
        if hasattr(param, sync.GOT_GRADIENT):
            setattr(param, sync.GOT_GRADIENT, False)
    if not hasattr(model, "set_requires_all_reduce"):  # its parts may have been prepared
        yield lambda *_: None
        return
    has_replicas = any(param.device_mesh.ndim > 1 for param in sharded[:1])
    unsummed: list[list[bool]] = []  # what was trainable in the passes before the last

    def before_backward(is_last: bool, runs: bool) -> None:
        if not has_replicas:
            return
        trainable = [runs and param.requires_grad for param in sharded]
        if unsummed and unsummed[0] != trainable and (runs or is_last):
            raise RunError(
                "the microbatches of one step reach different trainable parameters, which "
                "cluster.sharding=hybrid can't sum. Use fsdp, or train.microbatches=1."
            )
        unsummed.extend([trainable] if runs else [])
        model.set_requires_all_reduce(is_last)

    # The backward pass begins with the outermost unit, so that one needn't be gathered twice.
    model.set_reshard_after_forward(False, recurse=False)
    try:
        yield before_backward
    finally:
        model.set_reshard_after_forward(True, recurse=False)
        model.reshard()


def _without_views(_unit: nn.Module, _inputs: Any, output: Any) -> Any:
    """A change in place to a view, as by ReLU(inplace=True), would drop FSDP's hook on it."""

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf._base is not None

    tensors = leaves(output) if isinstance(output, torch.Tensor | tuple | list) else ()
    if any(is_view(leaf) for _, leaf in tensors):
        return map_leaves(lambda _, leaf: leaf.clone() if is_view(leaf) else leaf, output)
    return None


def _warn_if_large(unit: nn.Module, size: int, of: int) -> None:
    if size > max(LARGE_UNIT_BYTES, 0.75 * of) and dist.get_rank() == 0:
        log.warning(
            f"FSDP gathers {size / of:.0%} of the model at once on each rank, as "
            f"{type(unit).__name__}. Divide that into blocks, in an nn.ModuleList."
        )


def _track_use(number: int, slots: list[Any], hooked: set[int], *_: Any) -> None:
    """Runs at the end of a unit's forward pass, while its parameters are the gathered copies."""
    sync.Ranks.gather_order = (sync.Ranks.gather_order * 1_000_003 + number + 1) % 2**61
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
    odd: set[Any] = {p for p in params if p.ndim == 0 or p.is_complex()}
    odd.update(sync.sparse_weights(unit))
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
    """Yields the members of lists, and of a large Sequential. Inner ones come before outer ones."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    is_sequence = isinstance(module, nn.Sequential) and _bytes(module) > LARGE_SEQUENCE_BYTES
    for child in module.children():
        is_block = (is_list or is_sequence) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if not (is_block and is_list):  # a Sequential's member may be a whole backbone
            yield from _blocks(child)
        if is_block and _bytes(child):
            yield child


def _bytes(module: nn.Module) -> int:
    return sum(param.nbytes for param in module.parameters())
