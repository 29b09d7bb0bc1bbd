"""The forward pass: precision, compilation and `train.remat`."""

import logging
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainkeel.backends.blocks import find_blocks
from trainkeel.backends.torch import sharding
from trainkeel.backends.torch.distributed import device, mesh_for
from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.tree import leaves
from trainkeel.cluster.placement import find_placement
from trainkeel.stats import Stats
from trainkeel.task import Setup, current_step, named_arguments

log = logging.getLogger(__name__)

Call = Callable[..., Stats]
_LISTS = nn.ModuleList | nn.ModuleDict


def prepare(model: nn.Module, setup: Setup) -> nn.Module:
    """Places, shards and compiles `model` in place, so that no wrapper gets into its names."""
    if setup.slices and any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules()):
        raise UsageError(
            "With train.slices, SyncBatchNorm would depend on the ranks. Use BatchNorm."
        )
    if setup.remat:
        _recompute_blocks(model)
    if (mesh := mesh_for(setup.sharding, setup.shard_size)) is not None:
        sharding.shard(model, mesh, setup.precision == "bf16" and not setup.slices)
    else:
        model.to(device())
        if setup.slices and not setup.compile:
            sharding.round_as_if_sharded(model)
    if setup.compile:
        model.compile()
    return model


def autocast(setup: Setup) -> AbstractContextManager[Any]:
    if setup.precision == "fp32":
        return nullcontext()
    return torch.autocast(device().type, torch.bfloat16)


def with_step_info(function: Call, positional: int, setup: Setup, index: Any = None) -> Call:
    """Binds those of `rng`, `step` and `index` that it names. `index` is a microbatch's."""
    if not (names := named_arguments(function, positional)) or not (info := current_step.get()):
        return function
    given = info._asdict() | ({} if index is None else {"index": index})
    if setup.compile and isinstance(info.step, int):  # a number would be compiled in as a constant
        given["step"] = torch.full((), info.step, device=device())
    return partial(function, **{name: given[name] for name in names})


# torch compiles a function for any shape once it has seen it with two. If training and evaluation
# shared one, the kernels would depend on which came first, and a resume would round differently.


def for_training(setup: Setup) -> Call:
    return _with_settings(lambda loss, *args: loss(*args), setup)


def for_evaluation(setup: Setup) -> Call:
    return _with_settings(lambda metrics, *args: metrics(*args), setup)


def _with_settings(call: Call, setup: Setup) -> Call:
    if setup.compile:  # for the same reason, lengths that will vary do so from the first batch on
        call = torch.compile(call, dynamic=setup.data.lengths_vary or None)
    if setup.precision == "fp32":
        return call

    def with_autocast(*args: Any) -> Stats:
        with autocast(setup):
            return call(*args)

    return with_autocast


def _recompute_blocks(model: nn.Module) -> None:
    """Gives each block a `forward` of its own, since a wrapper would get into its names."""
    modules = {tuple(name.split(".")) if name else (): m for name, m in model.named_modules()}
    layers = {path: module for path, module in modules.items() if path and _is_layer(module)}
    lists = {path for path, part in modules.items() if isinstance(part, _LISTS | nn.Sequential)}
    in_lists = [path for path in layers if path[:-1] in lists or path in lists]  # such as a stem
    warn = log.warning if find_placement().rank == 0 else log.debug
    for block in find_blocks(layers, in_lists, "torch.", warn):
        whole = partial(_checkpointed, block, block.forward)
        block.forward = update_wrapper(whole, block.forward)
    for module in modules.values():  # a second run would add to the cache of transformers' models
        if getattr(getattr(module, "config", None), "use_cache", None) is True:
            module.config.use_cache = False


def _is_layer(module: nn.Module) -> bool:
    """A Sequential of single layers is one, but a Sequential of blocks is only a list."""

    def has_weights(part: nn.Module) -> bool:
        return next(part.parameters(), None) is not None

    if isinstance(module, _LISTS | torch.jit.ScriptModule):
        return False
    members = module.children() if isinstance(module, nn.Sequential) else ()
    return has_weights(module) and not any(has_weights(p) for m in members for p in m.children())


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **keys: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **keys)
    first: list[_BlockState] = []

    def run(*args: Any) -> Any:
        if torch.compiler.is_compiling():  # a graph recomputes values, and repeats no side effect
            return forward(*args, **keys)
        now = _BlockState(block, args, keys)
        if not first:
            first.append(now)
            output = forward(*args, **keys)
            now.check_inputs()
            return output
        first[0].check_inputs()
        first[0].restore(copies=True)
        try:
            return forward(*first[0].args, **first[0].keys)
        finally:
            now.restore(copies=False)

    return checkpoint(run, *args, use_reentrant=False)


class _BlockState:
    """What a block may read and change, besides the default generators that `checkpoint` keeps.

    Without it, batch norm would count each batch twice, and a second run could draw other numbers.
    """

    def __init__(self, block: nn.Module, args: tuple[Any, ...], keys: dict[str, Any]) -> None:
        self._name = type(block).__name__
        self.args, self.keys = [*map(_as_now, args)], {k: _as_now(v) for k, v in keys.items()}
        given = [leaf for _, leaf in leaves([args, keys])]
        self._inputs = [(t, t._version) for t in given if isinstance(t, torch.Tensor)]
        self._attributes = [(vars(module), dict(vars(module))) for module in block.modules()]
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in block.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]
        values = [*given, *(value for _, saved in self._attributes for value in saved.values())]
        self._generators = [(g, g.get_state()) for g in values if type(g) is torch.Generator]
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def check_inputs(self) -> None:
        if any(tensor._version != version for tensor, version in self._inputs):
            raise RunError(
                f"train.remat can't run {self._name} again, since its input has been changed in "
                "place. Write x = x + y for x += y, and set inplace=False in a first activation."
            )

    def restore(self, copies: bool) -> None:
        """With `copies`, the block writes to those, and its own buffers are left alone."""
        for attributes, saved in self._attributes:
            attributes.update(saved)
        for module, name, buffer, values in self._buffers:
            setattr(module, name, values.clone() if copies else buffer)
        for generator, state in self._generators:
            generator.set_state(state)
        random.setstate(self._python)
        np.random.set_state(self._numpy)


def _as_now(value: Any) -> Any:
    """The caller may add to a list afterwards, as DenseNet does."""
    return value.copy() if type(value) in (list, dict) else value
