"""The private torch names that have no public equal. A test fails when one of them moves."""

from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward


def backward(tensor: torch.Tensor, gradient: torch.Tensor) -> None:
    """`tensor.backward(gradient)`, whose check of the shapes takes 1.5% of a small model's step."""
    if not tensor.is_cpu or torch.overrides.has_torch_function((tensor, gradient)):
        return tensor.backward(gradient)
    _engine_run_backward(
        (tensor,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def shard_offsets(tensor: Any) -> list[int]:
    """Where this rank's shard of a DTensor begins, along each axis."""
    (chunk,) = tensor.__create_chunk_list__()
    return list(chunk.offsets)


def init_fsdp(module: Any) -> None:
    """Does now what FSDP does as the first forward pass begins."""
    module._get_fsdp_state()._lazy_init()


def place_in_file(file: str, start: int, length: int) -> Any:
    """What DCP's metadata holds for each chunk."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, start, length)


def new_stager(pinned: bool) -> Any:
    """DefaultStager wraps it, but in torch 2.11 drops its buffers after every save."""
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    return StateDictStager(pin_memory=pinned)
