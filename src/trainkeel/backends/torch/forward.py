"""Preparing a model, and calling a loss in the run's precision, compiled with that model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from trainkeel.backends.torch import remat, sharding
from trainkeel.backends.torch.distributed import device, mesh_for
from trainkeel.stats import Stats
from trainkeel.task import Setup, current_step, named_arguments


def prepare(model: nn.Module, setup: Setup) -> nn.Module:
    """Places, shards and compiles `model` in place, so that no wrapper gets into its names."""
    if setup.remat:
        remat.recompute_blocks(model)
    if (mesh := mesh_for(setup.sharding, setup.shard_size)) is not None:
        sharding.shard(model, mesh)
    else:
        model.to(device())
    if setup.compile:
        model.compile()
    return model


Call = Callable[..., Stats]  # of a function, and then its arguments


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
    return _as_set_up(lambda loss, *args: loss(*args), setup)


def for_evaluation(setup: Setup) -> Call:
    return _as_set_up(lambda metrics, *args: metrics(*args), setup)


def _as_set_up(call: Call, setup: Setup) -> Call:
    if setup.compile:  # for the same reason, lengths that will vary do so from the first batch on
        call = torch.compile(call, dynamic=setup.data.lengths_vary or None)
    if setup.precision == "fp32":
        return call

    def narrowed(*args: Any) -> Stats:
        with autocast(setup):
            return call(*args)

    return narrowed
