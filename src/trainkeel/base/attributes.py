"""The one reader of plain attributes, on the task, the hooks and the modules.

Checkpoints use it to save what has changed. A traced or captured step uses it to notice that a
value which it holds as a constant is out of date.
"""

import random
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from trainkeel.base import tree, wire
from trainkeel.base.arrays import is_array, spans_ranks, to_numpy
from trainkeel.base.secrecy import scrub

SMALL_ARRAY_BYTES = 2**16
LARGEST_NUMPY_BYTES = 2**26
LONGEST_CONTAINER = 100_000
DEEPEST_NESTING = 12  # which also ends a cycle

MISSING = object()  # the value of an attribute that an object doesn't have
_SCALARS = type(None), int, float, str, bytes, np.number, np.bool_
_CONTAINERS = list, tuple, set, frozenset, deque, dict, Counter, OrderedDict, defaultdict
_NAMESPACES = SimpleNamespace, Namespace


class Attribute(NamedTuple):
    owner: Any
    key: str

    @property
    def value(self) -> Any:
        own = getattr(self.owner, "__dict__", {})
        if self.key in own or self.key in own.get("_buffers", ()):
            return getattr(self.owner, self.key)
        on_class = getattr(type(self.owner), self.key, MISSING)
        is_slot = isinstance(on_class, MemberDescriptorType)
        return getattr(self.owner, self.key, MISSING) if is_slot else on_class


def values_of(holder: Any) -> dict[str, Any]:
    """Returns `vars(holder)`, with its slots too."""
    slots = [key for key in _slots(holder.__class__) if hasattr(holder, key)]
    return getattr(holder, "__dict__", {}) | {key: getattr(holder, key) for key in slots}


def find_objects(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The roots, their submodules, and the objects of the user's own classes that they hold."""
    found: dict[int, tuple[str, Any]] = {}
    queue = deque(roots.items())
    while queue:
        name, holder = queue.popleft()
        if id(holder) in found:
            continue
        found[id(holder)] = name, holder
        if is_torch_module(holder):
            queue += [(f"{name}.{key}", child) for key, child in holder.named_children()]
        for key in _keys(holder):
            value = Attribute(holder, key).value
            inner = tree.children(value) if type(value) in (list, tuple, dict) else None
            items = (
                {f"{key}.{k}": v for k, v in inner.items()} if inner and len(inner) < 100 else {}
            )
            for path, item in {key: value, **items}.items():
                if is_torch_module(item) or _is_users(item.__class__, holder.__class__):
                    queue.append((f"{name}.{path}", item))
    return dict(found.values())


def find(objects: Mapping[str, Any]) -> dict[str, Attribute]:
    """Returns every attribute of these objects, under a name such as `task.annealer.beta`."""
    return {
        f"{name}.{key}": Attribute(each, key)
        for name, each in objects.items()
        for key in _keys(each)
    }


def fingerprint(value: Any, read_tensors: bool = True) -> Any:
    """A value that equals an earlier fingerprint if `value` hasn't changed since.

    Without `read_tensors`, a tensor counts by its address, as it does for a CUDA graph.
    """
    if isinstance(value, _SCALARS):
        return repr(value)  # NaN doesn't equal itself
    if (state := generator_state(value)) is not None:
        return wire.digest(state)
    if isinstance(value, np.ndarray) and _is_plain_array(value):
        return wire.digest(value)
    if hasattr(value, "detach") and is_array(value) and not (spans_ranks(value) or value.is_sparse):
        if not read_tensors:  # a tensor with a grad_fn is made anew by each step that reads it
            return None if value.grad_fn else value.data_ptr()
        if value.nbytes <= SMALL_ARRAY_BYTES and not (value.is_meta or value.is_quantized):
            return wire.digest(to_numpy(value))
    if type(value) in _CONTAINERS and len(value) <= LONGEST_CONTAINER:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [type(value), *((key, fingerprint(item, read_tensors)) for key, item in items)]
    if hasattr(value, "detach") and is_array(value):  # a state_dict makes new views each time
        return (
            address(value),
            value._version,
            None if spans_ranks(value) else _Same(value, compared=False),
        )
    return _Same(value), len(value) if type(value) in _CONTAINERS else None


def address(array: Any) -> int:
    """Returns a number that is equal for a tensor and its views from `detach`."""
    array = array.to_local() if hasattr(array, "to_local") else array
    return array.data_ptr() if hasattr(array, "data_ptr") and not array.is_sparse else id(array)


def generator_state(value: Any) -> Any:
    """The state of a Python, NumPy or torch random generator, or None for anything else."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return {"kind": "python", "state": value.getstate()}
    if isinstance(value, np.random.Generator):
        return {"kind": "numpy", "state": value.bit_generator.state}
    if isinstance(value, np.random.RandomState):
        return {"kind": "legacy", "state": value.get_state(legacy=False)}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return {"kind": "torch", "state": value.get_state().numpy(), "device": str(value.device)}
    return None


def pack(value: Any, can_save: Callable[[Any], bool], depth: int = 0) -> Any:
    """Plain data with the framework's arrays as leaves. Raises TypeError for anything else."""
    if depth > DEEPEST_NESTING or (isinstance(value, str) and scrub(value) != value):
        raise TypeError("it holds a secret, or refers to itself")
    if isinstance(value, _SCALARS) or (isinstance(value, np.ndarray) and _is_plain_array(value)):
        return wire.decode(wire.encode(value))  # a copy
    if (state := generator_state(value)) is not None:
        return state
    if is_array(value) and not isinstance(value, np.ndarray) and can_save(value):
        return value
    kind = type(value)
    if kind in _CONTAINERS and len(value) <= LONGEST_CONTAINER:
        items = value if isinstance(value, dict) else dict(enumerate(value))
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        option: Any = factory or getattr(value, "maxlen", None)
    elif _class_named(option := [kind.__module__, kind.__name__]) is kind:
        if kind.__new__ not in (object.__new__, SimpleNamespace.__new__) or is_torch_module(value):
            raise TypeError(f"a {kind.__name__} has more than attributes")
        items, kind = values_of(value), object
    else:
        raise TypeError(f"a {kind.__name__} isn't plain data")
    wire.encode(list(items))
    packed = {key: pack(item, can_save, depth + 1) for key, item in items.items()}
    return {"kind": kind.__name__, "items": packed, "option": option}


def unpack(packed: Any, into: Any = None) -> Any:
    """Undoes `pack`. If it can, it fills `into` and returns it, since others may share that."""
    if not isinstance(packed, dict):
        if type(into) is not type(packed) or not (is_array(packed) and into.shape == packed.shape):
            return packed
        if hasattr(into, "detach") and into.dtype == packed.dtype:
            into.detach().copy_(packed)
        elif isinstance(into, np.ndarray) and into.flags.writeable and into.dtype == packed.dtype:
            into[...] = packed
        else:
            return packed
        return into
    if "items" not in packed:
        return _restore_generator(packed, into)
    items = {key: unpack(item) for key, item in packed["items"].items()}
    if packed["kind"] == "object":
        own = _class_named(packed["option"]) or SimpleNamespace
        into = into if type(into) is own else own.__new__(own)
        for key, item in items.items():
            object.__setattr__(into, key, item)
        return into
    kind: Any = next(kind for kind in _CONTAINERS if kind.__name__ == packed["kind"])
    content = items if issubclass(kind, dict) else list(items.values())
    if type(into) is kind and hasattr(into, "clear"):
        into.clear()
        (into.extend if kind in (list, deque) else into.update)(content)
        return into
    if kind is defaultdict:
        factories = {each.__name__: each for each in (int, float, str, list, dict, set)}
        return defaultdict(factories.get(packed["option"]), content)
    return deque(content, packed["option"]) if kind is deque else kind(content)


@contextmanager
def recording_reads(objects: Mapping[str, Any]) -> Iterator[dict[str, tuple[Attribute, Any]]]:
    """Collects the attributes of `objects` that are read before they are assigned.

    Each comes with the fingerprint that it had then. Only the user's own classes are watched.
    """
    names = {id(each): name for name, each in objects.items()}
    before = {id(each): values_of(each) for each in objects.values()}
    reads: dict[str, tuple[Attribute, Any]] = {}
    seen: set[tuple[int, str]] = set()

    def watched(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def getattribute(self: Any, key: str) -> Any:
            if id(self) in names and not key.startswith("__") and (id(self), key) not in seen:
                seen.add((id(self), key))
                attribute, was = Attribute(self, key), before[id(self)].get(key, MISSING)
                unassigned = attribute.value is was or (
                    was is MISSING and key not in values_of(self)
                )
                if unassigned and not hasattr(type(attribute.value), "__get__"):  # as a method has
                    reads[f"{names[id(self)]}.{key}"] = attribute, fingerprint(attribute.value)
            return original(self, key)

        return getattribute

    classes: Any = {type(each) for each in objects.values()} - {*_NAMESPACES}
    own = {kind: vars(kind).get("__getattribute__") for kind in classes}
    for kind in classes:
        kind.__getattribute__ = watched(kind.__getattribute__)
    for name, each in objects.items():  # a library's class isn't watched, so all count as read
        for key in vars(each) if type(each) in _NAMESPACES else ():
            reads[f"{name}.{key}"] = Attribute(each, key), fingerprint(getattr(each, key))
    try:
        yield reads
    finally:
        for kind, method in own.items():
            if method:
                kind.__getattribute__ = method
            else:
                del kind.__getattribute__


def changed(reads: Mapping[str, tuple[Attribute, Any]]) -> dict[str, Any]:
    """The new value of each attribute of `recording_reads` that has changed since it was read."""
    return {k: found.value for k, (found, was) in reads.items() if fingerprint(found.value) != was}


def is_torch_module(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def is_installed(kind: type) -> bool:
    """Whether a class belongs to Python, to an installed library or to trainkeel."""
    package = kind.__module__.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in (*sys.stdlib_module_names, "trainkeel") or "-packages/" in file


class _Same:
    """Compares by identity. It holds the object, so that no other can get its id."""

    def __init__(self, value: Any, compared: bool = True) -> None:
        self.value, self._compared = value, compared

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and (self.value is other.value or not self._compared)


def _keys(holder: Any) -> Iterable[str]:
    """A module's buffers that its state_dict leaves out count as attributes."""
    keys = [k for k in values_of(holder) if not _is_derived(type(holder), k)]
    if not is_torch_module(holder):
        return keys
    internal = _torch_internals()
    return [*(k for k in keys if k not in internal), *sorted(holder._non_persistent_buffers_set)]


@cache
def _torch_internals() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module()))


@lru_cache(4096)
def _slots(kind: Any) -> list[str]:
    fields = (pair for base in kind.__mro__[:-1] for pair in vars(base).items())
    return [
        key for key, field in fields if isinstance(field, MemberDescriptorType) and key[:2] != "__"
    ]


def _class_named(name: list[str]) -> Any:
    """Finds one of the user's own classes. A name from a file never causes an import."""
    found = getattr(sys.modules.get(name[0]), "__dict__", {}).get(name[1])
    return found if isinstance(found, type) and _is_users(found, object) else None


def _is_derived(kind: Any, key: str) -> bool:
    return isinstance(getattr(kind, key, None), cached_property)


@lru_cache(4096)
def _is_users(kind: Any, holder: Any) -> bool:
    if kind in _NAMESPACES:
        return True
    if issubclass(kind, (type, FunctionType, *_SCALARS)) or hasattr(kind, "__members__"):  # an Enum
        return False
    packages = {each.__module__.partition(".")[0] for each in (kind, holder)}
    in_own_package = len(packages) == 1 and not hasattr(holder, "named_children")
    return not is_installed(kind) or (
        in_own_package and packages.isdisjoint(sys.stdlib_module_names)
    )


def _is_plain_array(array: np.ndarray) -> bool:
    return wire.is_numeric(array.dtype) and array.nbytes <= LARGEST_NUMPY_BYTES


def _restore_generator(packed: dict[str, Any], into: Any) -> Any:
    kind, state = packed["kind"], packed["state"]
    if (generator_state(into) or {}).get("kind") != kind:
        into = None
    if kind == "python":
        (into := into or random.Random()).setstate(state)
    elif kind == "torch":
        torch = sys.modules["torch"]
        (into := into or torch.Generator(packed["device"])).set_state(torch.from_numpy(state))
    else:
        kinds = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
        bits = kinds[state["bit_generator"]]
        if kind == "legacy":
            (into := into or np.random.RandomState(bits())).set_state(state)
        else:
            (into := into or np.random.Generator(bits())).bit_generator.state = state
    return into
