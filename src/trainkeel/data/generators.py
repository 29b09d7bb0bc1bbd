"""The random generators that reading a source can draw from: the global ones, and its own."""

import gc
import logging
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

from trainkeel.base import attributes
from trainkeel.base.rng import seed_for_example
from trainkeel.run import user_code

# The search for a source's generators takes the nearest objects first, and stops at these counts.
MOST_OBJECTS, MOST_OF_ONE_CONTAINER = 200_000, 10_000

States = dict[str | int, Any]  # plain data, by a global generator's library or an own one's number


class Generators:
    def __init__(self, source: Any, label: Any = None) -> None:
        """`label` goes into the seeds of the source's own, so that two sets get other numbers."""
        self.own, self._label = dict(enumerate(find_generators(source))), label
        self.drawn = False  # whether one has changed under `preserved`

    def seed(self, *labels: object) -> None:
        seed_for_example(*labels)
        for number, generator in self.own.items():
            seed = xxhash.xxh3_64_intdigest(repr((self._label, number, labels)).encode())
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif isinstance(generator, np.random.RandomState | random.Random):
                generator.seed(seed % 2**32)
            else:
                generator.manual_seed(seed)

    def states(self) -> States:
        return get_states(global_generators() | self.own)

    def restore(self, states: States) -> None:
        for key, generator in (global_generators() | self.own).items():
            if key in states:
                attributes.unpack(states[key], into=generator)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Afterwards the generators are as they were before."""
        before = self.states()
        try:
            yield
        finally:
            if self.drawn or not _equal(before, self.states()):
                self.drawn = True
                self.restore(before)


def global_generators() -> dict[Any, Any]:
    found = {"python": random.random.__self__, "numpy": np.random.random.__self__}  # type: ignore[attr-defined]
    torch = sys.modules.get("torch")
    return found | {"torch": torch.default_generator} if torch else found


def get_states(generators: dict[Any, Any]) -> States:
    return {key: attributes.generator_state(each) for key, each in generators.items()}


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    return a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else a == b


def find_generators(source: Any) -> list[Any]:
    """Returns the generators that the source holds or its code names, in a repeatable order."""
    kinds: Any = (np.random.BitGenerator, np.random.RandomState, random.Random)
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    files = (name.removesuffix(".py").removesuffix("/__init__") for name in user_code.sources())
    modules = {"__main__", *(name.replace("/", ".") for name in files)}
    seen = {id(value): value for value in (source, *global_generators().values())}
    found, waiting = [], deque([source])
    while waiting and len(seen) < MOST_OBJECTS:
        for value in _referents(waiting.popleft(), modules):
            kind = type(value)  # isinstance would ask a lazy proxy for its class
            if kind in (str, int, float, bytes) or id(value) in seen:
                continue
            seen[id(value)] = value
            if not issubclass(kind, kinds):
                waiting.append(value)
            elif issubclass(kind, np.random.BitGenerator):
                found.append(np.random.Generator(value))
            elif kind is not random.SystemRandom:  # it has no state
                found.append(value)
    return found


def _referents(value: Any, modules: set[str]) -> list[Any]:
    """Returns what `value` holds. Classes and globals count only in `modules`, the user's own."""
    kind = type(value)
    if issubclass(kind, ModuleType | logging.Logger | set | frozenset):
        return []  # the first two lead to everything, and a set has no repeatable order
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if value.__module__ in modules else []
    if kind is FunctionType:
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if value.__globals__.get("__name__") not in modules:
            return held
        names = _names(value.__code__)
        named = [value.__globals__.get(name) for name in names]
        imported = [m for m in named if type(m) is ModuleType and m.__name__ in modules]
        return [*held, *named, *(vars(module).get(name) for module in imported for name in names)]
    if kind in (list, tuple, dict):
        return [*islice(value.values() if kind is dict else value, MOST_OF_ONE_CONTAINER)]
    held = []
    with suppress(AttributeError):  # gc would list them at a depth that varies with their storage
        held += object.__getattribute__(value, "__dict__").values()
    return [*held, *gc.get_referents(value)][:MOST_OF_ONE_CONTAINER]


def _names(code: CodeType) -> list[str]:
    """Returns the globals and attributes that some code uses, with its lambdas and the like."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
