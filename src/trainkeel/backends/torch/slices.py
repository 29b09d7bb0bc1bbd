"""`train.slices` on torch: each slice's forward and backward pass, and the sums of their gradients.

An all-reduce adds in an order of its own. So ranks exchange pieces by an all-to-all, add them in
the plan's order, and all-gather the sums, which moves as many bytes. FSDP takes that as its
reduce-scatter. DDP isn't used, since under torch.compile it would change the kernels.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

from trainkeel.backends.slices import Plan, refuse_written
from trainkeel.backends.torch import grad_allreduce, sync
from trainkeel.backends.torch.distributed import device
from trainkeel.base import attributes, wire
from trainkeel.base.arrays import at_least_32_bits
from trainkeel.base.errors import UnfitStep
from trainkeel.base.tree import leaves, map_leaves
from trainkeel.cluster.merging import BySlice
from trainkeel.data.source import Batch
from trainkeel.stats import SKIPPED, LatestValue, Stat, Stats, Summary

SLICES_WATCHED = 3  # an attribute that changes in each of the first so many is no cache
BUCKETS_AHEAD = 2  # whose exchange is under way when the backward pass waits for an earlier one
ALIGNMENT = 64  # elements. A CPU's kernels round the last few of a tensor differently
_STATISTICS = "running_mean", "running_var", "num_batches_tracked"
_COPIES = "clone", "copy_", "zero_", "fill_", "empty_like", "zeros_like", "ones_like", "full_like"


class Slices:
    """Divides a rank's rows, seeds each slice, and tells which slice a stat is from."""

    def __init__(self, plan: Plan, rank: int, reseed: Callable[..., None]) -> None:
        self.plan, self._rank, self._reseed = plan, rank, reseed
        self._watched: dict[int, list[set[str]]] = {}  # for each call in a step, what has changed
        self._layers: list[nn.Module] = []

    def begin_step(self, task: Any, modules: dict[str, nn.Module], step: int) -> None:
        self._roots, self._step, self._calls = {"task": task} | modules, step, 0
        layers = list({m: None for root in modules.values() for m in root.modules()})
        if layers != self._layers:
            found = attributes.find_objects(self._roots).items()
            self._layers, self._own_objects = layers, {k: v for k, v in found if _is_users(v)}
        self._numbers: dict[int, tuple[int, Any]] = {}  # by the id of a stat, which is kept too

    def gradients(
        self, forward: Callable[[Batch], Stats], batch: Batch, params: list[Any]
    ) -> tuple[list[Stats], torch.Tensor]:
        """Leaves the sum over all slices in each `grad`. Returns the stats and the whole weight."""
        plan, parts, self._calls = self.plan, [], self._calls + 1
        if any(param.dtype == torch.float16 for param in params):
            raise UnfitStep("A sum of slices would overflow in float16. Use bfloat16 or float32.")
        statistics = [b for name, b in self._buffers() if name.endswith(_STATISTICS)]
        before, rest = [buffer.clone() for buffer in statistics], OrderedSum(plan)
        assignments = _Assignments(self._own_objects)
        with _Gradients(plan, params, self._layers) as gradients:
            for number, rows in zip(plan.numbers[self._rank], self._own_slices(batch), strict=True):
                self._reseed(self._step, self._calls, number)
                with self._watching(), assignments.undone():
                    parts.append(stats := forward(rows))
                    gradients.backward(stats["loss"].total)
                for _, stat in leaves(stats):
                    self._numbers[id(stat)] = self._calls * plan.count + number, stat
                weight = torch.as_tensor(stats["loss"].weight, device=device()).detach()
                rest.add(_flat([weight.float(), *map(torch.sub, statistics, before)], plan))
                for buffer, old in zip(statistics, before, strict=True):
                    buffer.copy_(old)
            highest, negated_lowest = gradients.finish(rest, [mark := assignments.mark(), -mark])
        assignments.finish(alike=highest == -negated_lowest)
        weight, *changes = _parts(rest.whole(), [torch.empty(()), *statistics])
        for buffer, change in zip(statistics, changes, strict=True):
            mean = change / plan.count
            buffer.add_((mean if buffer.is_floating_point() else mean.round()).to(buffer.dtype))
        self._reseed(self._step, self._calls)
        return parts, weight

    def numbered(self, stats: Stats) -> Stats:
        """Takes what the train step has returned."""
        for name, value in stats.items():
            parts = [part for _, part in leaves(value)]
            if isinstance(parts[0], Summary):
                stats[name] = parts[0]  # rank 0 has the first slice
            elif all(id(part) in self._numbers for part in parts):
                stats[name] = BySlice({self._numbers[id(part)][0]: part for part in parts})
            elif isinstance(parts[0], Stat) and not (
                isinstance(parts[0], LatestValue) or name == SKIPPED
            ):
                raise UnfitStep(
                    f"Each rank would count {name}, so with train.slices it would depend on their "
                    "number. Return it from the loss function, or as a LatestValue."
                )
        return stats

    def evaluate(self, one: Callable[[Any, int], Stats], arrays: Any) -> Stats:
        """`one` takes a slice of this rank's arrays, and its number."""
        count, found = self.plan.count // self.plan.devices, dict[str, dict[int, Any]]()
        for number, rows in enumerate(_cut(arrays, count), self._rank * count):
            for name, value in one(rows, number).items():
                for place, (_, part) in enumerate(leaves(value)):
                    found.setdefault(name, {})[number << 16 | place] = part
        stats: Stats = {name: BySlice(parts) for name, parts in found.items()}
        return {k: v[0] if isinstance(v[0], Summary) else v for k, v in stats.items()}

    def _own_slices(self, batch: Batch) -> Iterator[Batch]:
        """A rank has read consecutive slices, and the plan may give them to others."""
        plan, count = self.plan, self.plan.count // self.plan.devices
        owners = {number: rank for rank, own in enumerate(plan.numbers) for number in own}
        readers = [number // count for number in plan.numbers[self._rank]]
        targets = [owners[self._rank * count + place] for place in range(count)]

        def exchange(_: Any, rows: torch.Tensor) -> torch.Tensor:
            order = sorted(range(count), key=targets.__getitem__)
            sent = torch.stack([rows.chunk(count)[place] for place in order]).view(torch.uint8)
            sizes = ([each.count(r) for r in range(plan.devices)] for each in (readers, targets))
            with sync.Ranks.waiting():
                dist.all_to_all_single(received := torch.empty_like(sent), sent, *sizes)
            return received.view(rows.dtype).view(rows.shape)

        moves = any(rank != number // count for number, rank in owners.items())
        return _cut(map_leaves(exchange, batch) if moves else batch, count)

    def _buffers(self) -> list[tuple[str, torch.Tensor]]:
        return [
            (f"{type(layer).__name__}.{name}", buffer)
            for layer in self._layers
            for name, buffer in layer.named_buffers(recurse=False)
            if name not in layer._non_persistent_buffers_set
        ]

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Refuses changes in place, which pass from one slice to the next on the same rank."""
        if len(changes := self._watched.setdefault(self._calls, [])) == SLICES_WATCHED:
            yield
            return

        def marks() -> tuple[list[Any], dict[str, Any]]:
            buffers = [(k, b) for k, b in self._buffers() if not k.endswith(_STATISTICS)]
            found = attributes.find(attributes.find_objects(self._roots)).items()
            values = {k: v.value for k, v in found if not _is_activation(v.value)}
            sums = [(name, sync.checksum(buffer.to_dense())) for name, buffer in buffers]
            return sums, {name: attributes.fingerprint(value) for name, value in values.items()}

        sums, before = marks()
        yield
        new_sums, after = marks()
        changes.append({name for name in after if after[name] != before.get(name)})
        always = set.intersection(*changes) if len(changes) == SLICES_WATCHED else ()
        for name in [*(pair[0] for pair in new_sums if pair not in sums), *sorted(always)]:
            refuse_written(name)


class _Assignments:
    """What the loss assigns to attributes. That may be a cache, which all slices fill alike."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self._owners = {name: vars(each) for name, each in objects.items()}
        self._values: dict[tuple[str, str], Any] = {}
        self._marks: set[str] = set()

    @contextmanager
    def undone(self) -> Iterator[None]:
        before, marks = {name: dict(own) for name, own in self._owners.items()}, {}
        yield
        for name, own in self._owners.items():
            assigned = {k: v for k, v in own.items() if v is not before[name].get(k, own)}
            if not any(
                isinstance(leaf, torch.Tensor) and not leaf.grad_fn for _, leaf in leaves(assigned)
            ):
                # With no table beside it, a number that changes is a counter, and not a length.
                for key, value in assigned.items():
                    if type(old := before[name].get(key)) in (int, float) and old != value:
                        refuse_written(f"{name}.{key}")
            for key in assigned:
                self._values[name, key] = value = own.pop(key)
                own |= {key: before[name][key]} if key in before[name] else {}
                if _is_activation(value):
                    self._values[name, key] = _OfOneSlice(f"{name}.{key}")
                else:
                    marks[name, key] = [_mark(leaf) for _, leaf in leaves(value)]
        self._marks.add(repr(sorted(marks.items())))

    def mark(self) -> int:
        return int(wire.digest(sorted(self._marks))[:15], 16)

    def finish(self, alike: bool) -> None:
        if not alike or len(self._marks) > 1:
            names = [k for k, v in self._values.items() if not isinstance(v, _OfOneSlice)]
            refuse_written(".".join(names[0]) if names else "an attribute, on another rank")
        for (name, key), value in self._values.items():
            self._owners[name][key] = value


class _OfOneSlice:
    """Stands for an activation that the loss has kept, since each rank would have another's."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, _: str) -> Any:
        raise AttributeError(f"With train.slices, {self._name} can be read only in the loss.")


def _is_activation(value: Any) -> bool:
    return any(getattr(leaf, "grad_fn", None) for _, leaf in leaves(value))


def _mark(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return sync.checksum(sync.local(value.detach()))
    return repr(value) if isinstance(value, int | float | str) else type(value).__name__


def _is_users(each: Any) -> bool:
    """FSDP gives a module a subclass of its own."""
    return hasattr(each, "__dict__") and not all(map(attributes.is_installed, type(each).__mro__))


def _cut(arrays: Any, count: int) -> Iterator[Any]:
    """Yields copies, since a kernel may round differently at another alignment in memory."""

    def part(at: int, _: Any, array: Any) -> Any:
        return array if array is None else array.chunk(count)[at].clone()

    return (map_leaves(partial(part, at), arrays) for at in range(count))


class OrderedSum:
    """Adds up one flat tensor from each slice. Each rank ends with its piece of the sum."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.terms = plan, 0
        self._partial_sums: list[torch.Tensor] = []
        self._total: Any = None
        self._received: Any = None
        self._work: Any = None

    def add(self, flat: torch.Tensor) -> None:
        """It writes to `flat`. A replica's exchange goes on in the background."""
        self._receive()
        self.terms += 1
        sent = flat if self._plan.sharded else self._add_in_pairs(flat)
        if sent is not None and self._plan.devices > 1:
            self._received = torch.empty_like(sent)
            self._work = dist.all_to_all_single(self._received, sent, async_op=True)
        else:
            self._received = sent
        if self._plan.sharded:  # or each rank would hold whole gradients
            self._receive()

    def piece(self) -> torch.Tensor:
        self._receive()
        return self._total

    def begin_gather(self) -> None:
        if (piece := self.piece()) is not None and self._plan.devices > 1:
            self._total = piece.new_empty(self._plan.devices * len(piece))
            pieces = list(self._total.chunk(self._plan.devices))
            self._work = dist.all_gather(pieces, piece, async_op=True)

    def whole(self) -> torch.Tensor:
        """Follows `begin_gather`."""
        self._wait()
        total, self._total = self._total, None
        return total

    def _wait(self) -> None:
        if self._work:
            with sync.Ranks.waiting():
                self._work.wait()
        self._work = None

    def _receive(self) -> None:
        if self._received is None:
            return
        self._wait()
        pieces, self._received = at_least_32_bits(self._received), None
        trees = self._plan.add_pieces(pieces.view(self._plan.devices, -1))
        trees = self._add_in_pairs(trees) if self._plan.sharded else trees
        for tree in () if trees is None else trees:
            self._total = tree if self._total is None else self._total.add_(tree)

    def _add_in_pairs(self, term: torch.Tensor) -> torch.Tensor | None:
        """Returns the sum once this rank's part of a tree is complete."""
        place = (self.terms - 1) % self._plan.own + 1
        for _ in range((place & -place).bit_length() - 1):
            term = self._partial_sums.pop().add_(term)
        if place == self._plan.own:
            return term
        self._partial_sums.append(term)
        return None


class _ReduceScatter(OrderedSum):
    """FSDP calls this with a unit's gradients, and adds the output to their shards."""

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self.add(input_tensor)
        is_last = self.terms * self._plan.devices == self._plan.count
        output_tensor.copy_(self.whole()) if is_last else output_tensor.zero_()


class _Gradients(ExitStack):
    """One step's gradients: FSDP's by unit, and the others in buckets."""

    def __init__(self, plan: Plan, params: list[Any], layers: list[nn.Module]) -> None:
        super().__init__()
        self._plan, self._params, self._slices = plan, params, 0
        whole = [p for p in reversed(params) if p.requires_grad and not sync.is_sharded(p)]
        size = grad_allreduce.bucket_bytes(whole)
        buckets = sync.buckets(whole, size, lambda param: param.dtype, lambda param: param.nbytes)
        self._buckets = [(bucket, OrderedSum(plan)) for bucket in buckets]
        self._used: set[torch.Tensor] = set()
        self._units = {unit: _ReduceScatter(plan) for unit in layers if hasattr(unit, "unshard")}
        for unit, reduce_scatter in self._units.items():
            unit.set_custom_reduce_scatter(reduce_scatter)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        if plan.devices > 1 and not plan.sharded:
            for param in whole:
                self.enter_context(param.register_post_accumulate_grad_hook(self._add_complete))

    def backward(self, total: torch.Tensor) -> None:
        self._slices, self._added = self._slices + 1, 0
        if total.requires_grad:  # these rows may have reached nothing that is trainable
            total.backward()
        while self._added < len(self._buckets):
            self._add_next()
        if any(param.grad is not None for bucket, _ in self._buckets for param in bucket):
            raise UnfitStep(
                "A parameter gets several gradients in one backward pass, which train.slices can't "
                "put in order. Give torch's checkpoint use_reentrant=False."
            )

    def finish(self, rest: OrderedSum, numbers: list[int]) -> list[int]:
        """Also returns the highest of each of `numbers` over the ranks."""
        for unit, reduce_scatter in self._units.items():
            if reduce_scatter.terms not in (0, self._slices):
                raise UnfitStep(
                    f"With train.slices, FSDP must run {type(unit).__name__} once in each slice, "
                    "or in none. Use cluster.sharding=replicated."
                )
        own = [int(p in self._used or getattr(p, sync.GOT_GRADIENT, False)) for p in self._params]
        own += numbers
        agreed = grad_allreduce.begin_agreement(own) if self._plan.devices > 1 else own.copy
        for _, ordered in self._buckets[-BUCKETS_AHEAD:]:
            ordered.begin_gather()
        rest.begin_gather()
        used = agreed()
        for bucket, ordered in self._buckets:
            for param, part in zip(bucket, _parts(ordered.whole(), bucket), strict=True):
                param.grad = torch.empty_like(param).copy_(part)
        for param, is_used in zip(self._params, used, strict=False):
            param.grad = param.grad if is_used else None
        return used[len(self._params) :]

    def _add_complete(self, _: torch.Tensor) -> None:
        """Buckets go in one order on all ranks, as far as the backward pass has filled them."""
        for bucket, _ in self._buckets[self._added :]:
            if any(param.grad is None for param in reversed(bucket)):
                return
            self._add_next()

    def _add_next(self) -> None:
        (bucket, ordered), self._added = self._buckets[self._added], self._added + 1
        self._used.update(param for param in bucket if param.grad is not None)
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
        ordered.add(_flat(grads, self._plan))
        for param in bucket:
            param.grad = None
        if self._slices * self._plan.devices == self._plan.count and self._added > BUCKETS_AHEAD:
            self._buckets[self._added - 1 - BUCKETS_AHEAD][1].begin_gather()


@torch.no_grad()
def _flat(tensors: list[torch.Tensor], plan: Plan) -> torch.Tensor:
    flat = at_least_32_bits(torch.cat([tensor.reshape(-1).to(device()) for tensor in tensors]))
    return pad(flat, (0, missing)) if (missing := -len(flat) % plan.devices) else flat


def _parts(flat: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([*(sizes := [each.numel() for each in like]), len(flat) - sum(sizes)])
    return [part.view(each.shape) for part, each in zip(parts, like, strict=False)]


class AsOnWholeTensors(TorchDispatchMode):
    """Makes an optimizer round on shards as on whole tensors, by gathering where it must."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        sharded = {id(t): t for _, t in leaves([args, kwargs]) if sync.is_sharded(t)}
        takes_lists = name.startswith(("_foreach_", "_fused_"))
        is_elementwise = torch.Tag.pointwise in op.tags or takes_lists
        is_elementwise &= name not in ("_foreach_norm", "_foreach_max", "_foreach_powsum")
        is_local = is_elementwise and all(map(_is_aligned, sharded.values()))
        if is_local or not sharded or op.is_view or name in _COPIES:
            return op(*args, **kwargs)
        if takes_lists and len(args[0]) > 1:  # one at a time, so that little is gathered at once
            results: list[Any] = []
            for at in range(len(args[0])):
                one = [arg[at : at + 1] if isinstance(arg, list) else arg for arg in args]
                results += self.__torch_dispatch__(op, types, one, kwargs) or []
            return results or None
        whole = {key: _gathered(tensor) for key, tensor in sharded.items()}
        given, keys = map_leaves(lambda _, leaf: whole.get(id(leaf), leaf), (args, kwargs))
        result = op(*given, **keys)
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = [named.get(each.name) for each in op._schema.arguments if each.is_write]
        for _, tensor in leaves(written):
            if sync.is_sharded(tensor):
                tensor.copy_(sync.placed_like(whole[id(tensor)], tensor))
        originals = {id(whole[key]): tensor for key, tensor in sharded.items()}
        return map_leaves(lambda _, leaf: originals.get(id(leaf), leaf), result)


def _is_aligned(tensor: Any) -> bool:
    rows = -(-len(tensor) // tensor.device_mesh.size()) if tensor.ndim else 1
    return tensor.placements[0].is_shard(0) and rows * math.prod(tensor.shape[1:]) % ALIGNMENT == 0


def _gathered(tensor: Any) -> torch.Tensor:
    """Keeps the strides, which the order of a sum follows."""
    whole = tensor.full_tensor()
    if whole.stride() == tensor.stride() or 0 in tensor.stride():
        return whole
    return whole.new_empty_strided(whole.shape, tensor.stride()).copy_(whole)
