"""Digests of each step's examples and state, from which the drill tells where two runs diverge.

With TRAINKEEL_TRACE set to a folder, each rank appends a JSON line a step to rank<N>.jsonl there,
and waits for the device to do so.
"""

import json
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainkeel.base import tree
from trainkeel.base.arrays import is_array, to_numpy

VARIABLE = "TRAINKEEL_TRACE"
LONGEST_EVERY = "TRAINKEEL_LONGEST_EVERY"  # so that hooks come due within a drill's few steps

_folder, _longest_every = os.environ.get(VARIABLE), int(os.environ.get(LONGEST_EVERY, 0))


def is_on() -> bool:
    return bool(_folder)


def shorten(every: int) -> int:
    return min(every, _longest_every or every)


def record(step: int, state: Any, batch: Any, device: str) -> None:
    """Notes the state after `step`, and this rank's rows.

    An attempt's first line has the state that it starts from, and no batch.
    """
    arrays = {name: to_numpy(array) for name, array in _leaves(batch)}
    real: Any = slice(None)
    if "mask" in arrays:
        real = arrays.pop("mask") > 0
        arrays = {name: array for name, array in arrays.items() if array.shape[:1] == real.shape}
    line = {
        "step": step,
        "state": _digests(state),
        "arrays": [name for name, leaf in _leaves(state) if is_array(leaf)],
        "rows": {name: [_digest(row) for row in array[real]] for name, array in arrays.items()},
        "shapes": {name: array.shape[1:] for name, array in arrays.items()},
        "time": time.monotonic(),
        "pid": os.getpid(),
        "device": device,
    }
    with Path(_folder or "", f"rank{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        file.write(json.dumps(line) + "\n")


def _digests(value: Any) -> dict[str, str]:
    return {name: _digest(leaf) for name, leaf in _leaves(value)}


def _leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields arrays and plain values. Other objects are left out."""
    for path, leaf in tree.leaves(value, _children):
        if is_array(leaf) or isinstance(leaf, int | float | str | bytes):
            yield tree.dotted(path), leaf


def _children(value: Any) -> Mapping[Any, Any] | None:
    """Opens any framework's containers."""
    if isinstance(value, type):
        return {}
    if hasattr(value, "state_dict") and not isinstance(value, Mapping):
        return value.state_dict()
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if is_dataclass(value) and not is_array(value):
        return getattr(value, "__dict__", {})
    return tree.children(list(value) if isinstance(value, deque) else value)


def _digest(leaf: Any) -> str:
    """Hashes the part that this rank holds."""
    digest = xxhash.xxh3_64()
    try:
        if hasattr(leaf, "addressable_shards"):
            parts = [shard.data for shard in leaf.addressable_shards]
        else:
            parts = [leaf.to_local() if hasattr(leaf, "to_local") else leaf]
        for part in parts:
            array = to_numpy(part[...] if is_array(part) else part)  # indexing reads a jax.Ref
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    except Exception:  # a JAX key prints its bits; a leaked tracer has none
        digest.update(str(leaf).encode())
    return digest.hexdigest()
