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

from trainkeel.backends.torch import disk_offload, private, sync
from trainkeel.backends.torch.distributed import device
from trainkeel.base.errors import RunError
from trainkeel.base.tree import leaves, map_leaves

log = logging.getLogger(__name__)

# A smaller Sequential is gathered as one, so that its layers' weights can be read from outside it.
LARGE_SEQUENCE_BYTES = 16 * 2**20
LARGE_UNIT_BYTES = 256 * 2**20
# Autocast casts their weights and biases to bf16 before any use.
_PRODUCTS = nn.Linear, nn.MultiheadAttention, nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_CAST_NAMES = "weight", "bias", "in_proj_weight", "in_proj_bias"


def shard(model: nn.Module, mesh: Any, in_bf16: bool) -> None:
    """Each block is gathered on its own, and the rest of the model as one.

    With `in_bf16`, what autocast would cast is gathered in that type, since autocast's own copies
    would stay until the backward pass: a whole model on each rank. Nothing else is rounded.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

    # Inputs are left to autocast, which doesn't round a time step or a table of angles.
    bf16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    units, size = [*_separate_blocks(model), model], _bytes(model)
    replicated: set[nn.Parameter] = set()
    with disk_offload.sharding(model):
        for unit in units:  # each comes into memory, and moves to the device, in turn
            replicated |= _unshardable(unit, replicated)
            own = [p for p in unit.parameters() if not sync.is_sharded(p) and p not in replicated]
            if cast := _to_gather_in_bf16(unit, own) if in_bf16 else []:
                replicated |= set(own) - set(cast)
                own = cast
            elif in_bf16:  # or autocast's cache would keep its copies in an evaluation too
                unit.register_forward_hook(torch.compiler.disable(_clear_autocast_cache))
            _warn_if_large(unit, sum(param.nbytes for param in own), size)
            for param in own:  # FSDP takes no other layout
                param.data = param.data.contiguous()
            sync.Ranks.broadcast(own)  # the runtime does this for all that stays whole
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=True,
                mp_policy=bf16 if cast else MixedPrecisionPolicy(),
                ignored_params=replicated,
            )
            disk_offload.release(own)
        model.to(device())
    watchers: dict[nn.Module, _Watcher] = {}
    for number, unit in enumerate(units):
        watchers[unit] = _Watcher(unit, number, watchers)
        if device().type == "cpu":  # where gathering the next unit early overlaps with nothing
            unit.set_modules_to_backward_prefetch([unit])
        if unit is not model:
            unit.register_forward_hook(torch.compiler.disable(_without_views), prepend=True)
    if in_bf16:  # a hook may call the model outside autocast
        model.forward = torch.autocast(device().type, torch.bfloat16)(model.forward)


class _Watcher:
    """The hooks that let a unit's parameters thaw, and go unused on some ranks or on all.

    FSDP reduces the gradients that a rank has, so ranks that take other branches would disagree.
    Each gathered parameter therefore holds zeros, which take no memory, until its gradient comes.
    """

    def __init__(self, unit: nn.Module, number: int, earlier: dict[nn.Module, "_Watcher"]) -> None:
        self._number, self._has_run = number, False
        self._inner = [earlier[module] for module in unit.modules() if module in earlier]
        taken = {param for watcher in self._inner for param in watcher._slots}
        self._slots: dict[torch.Tensor, tuple[nn.Module, str]] = {
            param: (module, name)
            for module in unit.modules()
            for name, param in module.named_parameters(recurse=False)
            if sync.is_sharded(param) and param not in taken
        }
        self._zeros: dict[torch.Tensor, torch.Tensor] = {}  # by gathered parameter
        disable = torch.compiler.disable
        unit.register_forward_pre_hook(disable(self._init_fsdp), prepend=True)
        unit.register_forward_hook(disable(self._after_forward), prepend=True)

    def _init_fsdp(self, unit: nn.Module, _inputs: Any) -> None:
        """FSDP takes the gradients' dtype from the parameters that are trainable at this time."""
        if self._has_run:
            return
        self._has_run = True
        params = [p for watcher in (self, *self._inner) for p in watcher._slots]
        frozen = [p for p in params if p.is_floating_point() and not p.requires_grad]
        for param in frozen:
            param.requires_grad = True
        private.init_fsdp(unit)
        for param in frozen:
            param.requires_grad = False

    def _after_forward(self, _unit: nn.Module, _inputs: Any, output: Any) -> None:
        """Runs while the unit's parameters are still the gathered copies."""
        sync.Ranks.note_gather(self._number + 1)
        for sharded, (module, name) in self._slots.items():
            if (gathered := getattr(module, name)) is sharded:  # a part that was prepared alone
                continue
            sharded.requires_grad = gathered.requires_grad  # the forward pass may have changed it
            if gathered.requires_grad and gathered not in self._zeros:
                self._zeros[gathered] = gathered.new_zeros(()).expand_as(gathered)
                gathered.register_hook(functools.partial(self._note_gradient, sharded, gathered))
                setattr(sharded, sync.GOT_GRADIENT, False)
        for watcher in (self, *self._inner):  # an inner unit may have run in another microbatch
            watcher._put_zeros()
        for _, leaf in leaves(output):  # a unit that has run twice is reduced twice
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self._put_zeros)

    def _put_zeros(self, *_: Any) -> None:
        for gathered, zeros in self._zeros.items():
            if gathered.grad is None or gathered.grad is zeros:
                gathered.grad = zeros if gathered.requires_grad else None

    def _note_gradient(self, sharded: torch.Tensor, gathered: torch.Tensor, grad: Any) -> None:
        if grad is not None:
            setattr(sharded, sync.GOT_GRADIENT, True)
            if sync.Ranks.on_gathered_gradient:
                sync.Ranks.on_gathered_gradient(sharded, grad)
            if gathered.grad is self._zeros[gathered]:
                gathered.grad = None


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
        if runs:  # NCCL wouldn't notice that a rank leaves out the pass's collectives
            sync.Ranks.note_gather(0)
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


def round_as_if_sharded(model: nn.Module) -> None:
    """FSDP adds up the gradients of a unit's inputs first, and takes only contiguous weights."""

    def join_inputs(_unit: nn.Module, *given: Any) -> Any:
        found = {path: t for path, t in leaves(given) if getattr(t, "requires_grad", False) is True}
        if not (found and torch.is_grad_enabled()):
            return None
        joined = dict(zip(found, _Identity.apply(*found.values()), strict=True))
        return map_leaves(joined.get, given)

    for unit in (*_separate_blocks(model), model):
        unit.register_forward_pre_hook(join_inputs, with_kwargs=True)
    for param in model.parameters():
        param.data = param.data.contiguous()


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, *inputs: torch.Tensor) -> Any:
        return inputs

    @staticmethod
    def backward(_context: Any, *grads: torch.Tensor) -> Any:
        return grads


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


def _to_gather_in_bf16(unit: nn.Module, own: list[nn.Parameter]) -> list[nn.Parameter]:
    """FSDP gathers a unit in one type, so the rest of `own` must then stay whole.

    That takes 16 bytes for each, with AdamW. If autocast's copies take less, it returns none.
    """
    others = {
        param
        for layer in unit.modules()
        for name, param in layer.named_parameters(recurse=False)
        if not (_is_product(type(layer)) and name in _CAST_NAMES)
    }
    cast = [p for p in own if p not in others and p.dtype in (torch.float32, torch.float16)]
    count, total = (sum(param.numel() for param in params) for params in (cast, own))
    return cast if 16 * (total - count) <= 2 * count else []


def _is_product(kind: type[nn.Module]) -> bool:
    """A subclass with a `forward` of its own may do anything with its weights."""
    if (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D"):  # GPT-2's
        return True
    return any(kind.forward is known.forward for known in (*_PRODUCTS, *_TRANSPOSED))


def _clear_autocast_cache(*_: Any) -> None:
    torch.clear_autocast_cache()


def _unshardable(unit: nn.Module, known: set[nn.Parameter]) -> set[nn.Parameter]:
    """FSDP takes no scalars, sparse gradients or complex numbers, and one dtype in a unit."""
    params = [p for p in unit.parameters() if not sync.is_sharded(p) and p not in known]
    odd: set[Any] = {p for p in params if p.ndim == 0 or p.is_complex()}
    tables = (m for m in unit.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    odd.update(table.weight for table in tables if table.sparse)
    if torch.__version__ < "2.13":  # nor integers
        odd.update(param for param in params if not param.is_floating_point())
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
