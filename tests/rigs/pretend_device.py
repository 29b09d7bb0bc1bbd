"""An accelerator named "pretend", which computes on the CPU and is as strict as CUDA.

Importing this module installs it for good, so only a process of its own does. A tensor on it is a
plain torch.Tensor whose storage is host memory, and each operator runs the CPU's kernel on that.

It has its own random generator and CUDA's autocast rules, refuses what CUDA would, and tells
`observers` of each call that would wait for a GPU. It has no streams, and can't be compiled for.
"""

import re
from functools import partial
from pathlib import Path

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

aten, HOST = torch.ops.aten, torch.device("cpu")
# Each is called with a kind of event, "wait", "dtype", "autocast" or "cudnn", and its details.
observers = []
_generator = torch.Generator()

# Besides pointwise operators, these take a scalar tensor from the host as they would a number.
TAKE_HOST_SCALARS = "fill", "masked_fill", "index_put", "_index_put_impl", "_foreach"
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
# From the docs of torch.use_deterministic_algorithms: on CUDA, these raise under it.
NOT_DETERMINISTIC = re.compile(
    r"(avg_pool3d|_?adaptive_\w+|fractional_max_pool\w+|upsample_(tri|bicubic|linear)\w+"
    r"|reflection_pad\w+|grid_sampler\w+|_ctc_loss)_backward|nll_loss2d_forward|put_"
)


class Backend(backend_registration._DummyBackendModule):
    """What torch.pretend offers, as torch.cuda does."""

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def _tell(kind, detail):
    for observer in observers:
        observer(kind, detail)


# The two views of one piece of memory


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host  # which owns the memory
    return storage


def _point_at(tensor, host):
    layout = _device_storage(host.untyped_storage()), host.storage_offset(), host.shape
    with torch._C._DisableTorchDispatch():
        aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, *layout, host.stride())
    return tensor


def _to_device(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_to_device, value))
    if isinstance(value, torch.Tensor):
        return _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
    return value


def _to_host(value):
    if isinstance(value, list | tuple):
        return [_to_host(item) for item in value]
    if _is_on_device(value):
        layout = value.untyped_storage().host, value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype, device=HOST).set_(*layout)
    if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
        return value.untyped().host
    return HOST if isinstance(value, torch.device) else value


def _tensors(values):
    items = (item for v in values for item in (v if isinstance(v, list | tuple) else [v]))
    return [item for item in items if isinstance(item, torch.Tensor)]


# Operators


def _run(operator, *args, **kwargs):
    name, schema = operator.overloadpacket.__name__, operator._schema
    _check(operator, name, args, kwargs)
    on_host, named = _to_host(args), {key: _to_host(value) for key, value in kwargs.items()}
    if torch.Tag.nondeterministic_seeded in operator.tags:
        with torch.random.fork_rng([]):
            torch.set_rng_state(_generator.get_state())
            result = operator(*on_host, **named)
            _generator.set_state(torch.get_rng_state())
    elif name == "histc":  # only CUDA's kernel takes integers
        result = operator(on_host[0].double(), *on_host[1:]).to(args[0].dtype)
    else:
        result = operator(*on_host, **named)
    if not schema.is_mutable:
        return result if kwargs.get("device") == HOST else _to_device(result)
    tensors, hosts = _tensors([*args, *kwargs.values()]), _tensors([*on_host, *named.values()])
    given = {id(host): (tensor, host) for tensor, host in zip(tensors, hosts, strict=True)}
    for tensor, host in given.values():  # as after resize_
        if _layout(tensor) != _layout(host):
            _point_at(tensor, host)

    def returned(host):
        return given[id(host)][0] if id(host) in given else _to_device(host)

    return tuple(map(returned, result)) if isinstance(result, tuple) else returned(result)


def _layout(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _check(operator, name, args, kwargs):
    """Refuses what CUDA would, and tells the observers what CUDA would do."""
    tensors, tags = _tensors([*args, *kwargs.values()]), operator.tags
    if name in ("copy_", "_to_copy"):
        ends = {tensor.device.type for tensor in tensors}
        ends.add(kwargs.get("device", tensors[0].device).type)
        if len(ends) > 1 and not (kwargs.get("non_blocking") or any(args[2:])):
            _tell("wait", "copy")  # in either direction, a blocking copy empties the queue
        return
    if "device" in kwargs:  # such as zeros_like, which takes only a shape from its tensor
        tensors = []
    elif operator.overloadpacket in INDEXING:
        indices = _tensors([args[1]])
        by_mask = any(index.dtype == torch.bool for index in indices)
        if not all(map(_is_on_device, indices)) or (by_mask and not _is_one_value(args)):
            _tell("wait", name)
        tensors = _tensors([args[0], *args[2:]])
    elif torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
        _tell("wait", name)
    takes_scalars = torch.Tag.pointwise in tags or name.startswith(TAKE_HOST_SCALARS)
    for tensor in tensors:
        is_written = operator._schema.is_mutable and tensor is tensors[0]
        if not _is_on_device(tensor) and (tensor.ndim or is_written or not takes_scalars):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a generator on the device, and not the CPU's, in {operator}")
    if torch.are_deterministic_algorithms_enabled() and NOT_DETERMINISTIC.fullmatch(name):
        raise RuntimeError(f"{operator} has no deterministic implementation")
    if name in ("mm", "addmm", "convolution", "_log_softmax"):
        _tell("dtype", (name, _dtype_name(tensors[0])))
    if name == "convolution" and torch.backends.cudnn.benchmark:
        _tell("cudnn", (name, *(tuple(tensor.shape) for tensor in tensors)))


def _dtype_name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def _is_one_value(args):
    """`tensor[mask] = 0` is a masked_fill_, which needn't count the mask."""
    return len(args) > 2 and args[2].numel() == 1


def _attention(query, key, *args, **kwargs):
    """On an H100 torch prefers cuDNN's kernel, which builds a plan for each shape."""
    is_allowed = not torch.are_deterministic_algorithms_enabled() and query.itemsize == 2
    if is_allowed and torch.backends.cuda.cudnn_sdp_enabled():
        _tell("cudnn", ("attention", tuple(query.shape), tuple(key.shape)))
    return aten.scaled_dot_product_attention.default.decompose(query, key, *args, **kwargs)


# Autocast


def _autocast_lists():
    """Yields each operator that CUDA's autocast handles, with its list in torch's header."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        (body,) = re.findall(rf"#define AT_FORALL_{policy}\(_\)((?:.*\\\n)+.*)", header)
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", body):
            yield getattr(getattr(aten, name), overload or "default"), policy


def _autocast(operator, policy, *args, **kwargs):
    def is_eligible(value):
        return _is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64

    def cast(value):
        if isinstance(value, list | tuple):
            return [cast(item) for item in value]
        return value.to(dtype) if is_eligible(value) else value

    _tell("autocast", (operator.overloadpacket.__name__, _dtype_name(_tensors(args)[0])))
    is_wide = any(t.dtype == torch.float32 for t in _tensors(args) if is_eligible(t))
    is_narrow = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and not is_wide)
    dtype = torch.get_autocast_dtype(DEVICE.type) if is_narrow else torch.float32
    has_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        if policy == "FP32_SET_OPT_DTYPE" and has_dtype:  # the caller's choice holds
            return operator(*args, **kwargs)
        return operator(*cast(args), **kwargs)


def _refuse_in_autocast(*_, **__):
    raise RuntimeError("binary_cross_entropy is unsafe to autocast")


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For deepcopy. A device that is written in Python has no allocator."""
    return _device_storage(storage.host.clone()) if storage.device == DEVICE else clone(storage)


def _install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, name, overload = re.fullmatch(r"(.*)::([^.]+)\.?(.*)", full_name).groups()
        if space != "aten" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue  # it is made of other operators, on any device
        operator = getattr(getattr(aten, name), overload or "default")
        if not operator.is_view:
            _aten.impl(operator, partial(_run, operator), "PrivateUse1")
        elif has_kernel(full_name, "CPU"):  # which touches no values
            _aten.impl(operator, partial(operator.redispatch, _CPU), "PrivateUse1")
    _aten.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    # So that Module.to moves a parameter in place, as it does to CUDA, and tied weights stay tied.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    for operator, policy in _autocast_lists():
        _aten.impl(operator, partial(_autocast, operator, policy), "AutocastPrivateUse1")
    _aten.impl("binary_cross_entropy", _refuse_in_autocast, "AutocastPrivateUse1")
    _any.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.UntypedStorage.clone = _clone_storage
    torch.accelerator.current_device_index = lambda: 0
    torch.autograd.set_multithreading_enabled(False)  # so that an observer sees who called backward


backend_registration._setup_privateuseone_for_python_backend("pretend", Backend())
DEVICE, _CPU = torch.device("pretend", 0), DispatchKeySet(DispatchKey.CPU)
_aten, _any = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_install()
