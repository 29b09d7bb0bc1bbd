"""Python's, NumPy's and torch's global random generators, made to follow the run's seed."""

import random
import sys

import numpy as np
import xxhash

from trainkeel.base import wire

_shared_with_a_source = False


def seed_for_building(*labels: object) -> None:
    """Before something is built from the config. torch's is seeded if torch has been imported."""
    seed = _seed(labels)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def seed_for_step(*labels: object) -> None:
    """Before a step or a hook's call. The runtime seeds its framework's generator."""
    if not _shared_with_a_source:
        _seed(labels)


def share_with_a_source() -> None:
    """A source reads beside the steps, and one that seeds them itself mustn't be disturbed."""
    global _shared_with_a_source
    _shared_with_a_source = True


def states() -> dict[str, str]:
    """Compare two results with `drawn_since` to tell whether some code used a generator."""
    found = {"python": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_rng_state().numpy()
    return {name: wire.digest(state) for name, state in found.items()}


def drawn_since(before: dict[str, str]) -> list[str]:
    now = states()
    return [name for name, state in before.items() if now[name] != state]


def _seed(labels: tuple[object, ...]) -> int:
    seed = xxhash.xxh3_64_intdigest(repr(labels).encode())
    random.seed(seed)
    np.random.seed(seed % 2**32)  # a longer seed takes several times as long
    return seed
