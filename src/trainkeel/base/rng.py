"""Python's, NumPy's and torch's global random generators, made to follow the run's seed."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import xxhash

from trainkeel.base import wire


def seed_for_building(*labels: object) -> None:
    """Seeds them before a `_target_` is built, and torch's too if torch has been imported."""
    seed = _seed(labels)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def seed_for_step(*labels: object) -> None:
    """Seeds them before a step or a hook. The runtime seeds its framework's generator."""
    _seed(labels)


def seed_for_example(*labels: object) -> None:
    """Seeds them before a read. torch.manual_seed would be slow, and seed the GPUs too."""
    seed = _seed(("example", *labels))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Afterwards the generators are as they were before."""
    torch = sys.modules.get("torch")
    before: Any = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        if torch:
            torch.set_rng_state(before[2])


def rng_states() -> dict[str, str]:
    """Compare two results with `drawn_since` to tell whether some code used a generator."""
    found = {"python": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_rng_state().numpy()
    return {name: wire.digest(state) for name, state in found.items()}


def drawn_since(before: dict[str, str]) -> list[str]:
    now = rng_states()
    if "torch" in now and "torch" not in before:  # it was imported meanwhile
        torch = sys.modules["torch"]
        unused = torch.Generator().manual_seed(torch.initial_seed()).get_state()
        before = before | {"torch": wire.digest(unused.numpy())}
    return [name for name, state in before.items() if now[name] != state]


def _seed(labels: tuple[object, ...]) -> int:
    seed = xxhash.xxh3_64_intdigest(repr(labels).encode())
    random.seed(seed)
    np.random.seed(seed % 2**32)  # a longer seed takes several times as long
    return seed
