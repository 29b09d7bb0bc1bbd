"""One rank of many on torch's fake process group, with large tensors that are never written.

The system gives a tensor no memory until it is touched, so DDP, FSDP and the optimizer run
unchanged at any size. That shows live memory and collectives, but no values or streams.
"""

import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch._subclasses import FakeTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainkeel.backends.torch import distributed, sync

LARGE = 4096  # elements
aten = torch.ops.aten


@contextmanager
def fake_rank(rank, size):
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        sync.Ranks.gather_order = 0
        distributed._mesh.cache_clear()
        _clear_sharding_prop_cache()  # it holds the meshes too
        dist.destroy_process_group()


def finished_work(tensors):
    """The fake group's own has no result."""
    (future := torch.futures.Future()).set_result(tensors)
    return _create_work_from_future(future)


class Collective(NamedTuple):
    name: str
    group: str  # "world", "shard" or "replica", or "other" for a second one of all ranks
    dtype: torch.dtype
    elements: int
    products_before: int  # the matrix products that the rank had made


class Hollow(TorchDispatchMode):
    """Gives large results their shapes alone, and notes collectives and live memory."""

    def __init__(self):
        super().__init__()
        self.collectives, self.products, self.peak = [], 0, 0
        self._dtypes = weakref.WeakKeyDictionary()  # by storage

    def live(self, dtype=None):
        return sum(s.nbytes() for s, own in self._dtypes.items() if dtype in (None, own))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter, FakeTensor) for kind in types):
            return NotImplemented  # a DTensor comes back as its shard
        kwargs = kwargs or {}
        self.products += operator.overloadpacket in (aten.mm, aten.addmm)
        if operator.namespace == "c10d":
            self._note(operator, dist.ProcessGroup.unbox(_first(args, torch.ScriptObject)), args)
            work = finished_work(args[0]).boxed()
            return (args[0], work) if len(operator._schema.returns) == 2 else work
        if operator.namespace == "_c10d_functional" and isinstance(args[-1], str):
            self._note(operator, dist.distributed_c10d._resolve_process_group(args[-1]), args)
        result = self._result(operator, args, kwargs)
        for tensor in filter(_is_large, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self._dtypes:
                self._dtypes[storage] = tensor.dtype
                if storage.nbytes() > 2**20:
                    self.peak = max(self.peak, self.live())
        return result

    def _note(self, operator, group, args):
        ranks = dist.get_process_group_ranks(group)
        kind = "shard" if ranks[1] == ranks[0] + 1 else "replica"
        if len(ranks) == dist.get_world_size():
            kind = "world" if group.group_name == dist.group.WORLD.group_name else "other"
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        whole, name = max(tensors, key=torch.numel), operator.overloadpacket.__name__
        name = name.replace("_", "").removesuffix("base")
        self.collectives.append(Collective(name, kind, whole.dtype, whole.numel(), self.products))

    def _result(self, operator, args, kwargs):
        if operator is aten.zeros.default and torch.Size(args[0]).numel() > LARGE:
            return torch.empty(*args, **kwargs)
        if operator.is_view or not any(map(_is_large, tree_leaves((args, kwargs)))):
            return operator(*args, **kwargs)
        if operator.name() == "fsdp::all_gather_copy_in":  # it returns views, and doesn't say so
            return args[1][: args[3]], args[1]
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        args = tree_map_only(torch.Tensor, lambda tensor: _empty(tensor, "meta"), args)
        shapes = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        return tree_map_only(torch.Tensor, lambda tensor: _empty(tensor, "cpu"), shapes)


def _first(values, kind):
    return next(value for value in values if isinstance(value, kind))


def _is_large(value):
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.is_cpu and value.numel() > LARGE


def _empty(like, device):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
