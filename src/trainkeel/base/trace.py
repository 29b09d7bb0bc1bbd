"""Digests of each step's examples and state, from which the drill tells where two runs part.

With TRAINKEEL_TRACE set to a folder, each rank appends a JSON line a step to rank<N>.jsonl there,
and waits for the device to do so. Without it, `begin` and `record` do nothing.
"""

import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainkeel.base.arrays import is_array, to_numpy

VARIABLE = "TRAINKEEL_TRACE"

_folder = os.environ.get(VARIABLE)


def is_on() -> bool:
    return bool(_folder)


def begin(step: int, state: Any, task: Any, device: str) -> None:
    """The state that an attempt starts from, new or restored."""
    if _folder:
        _write(Path(_folder), step, state, task, pid=os.getpid(), device=device)


def record(step: int, state: Any, task: Any, batch: Any) -> None:
    """The state after `step`, and this rank's rows of the batch that led to it."""
    if _folder:
        arrays = {name: to_numpy(array) for name, array in _leaves(batch, "")}
        real = arrays.pop("mask") > 0 if "mask" in arrays else slice(None)
        rows = {name: [_digest(row) for row in array[real]] for name, array in arrays.items()}
        _write(Path(_folder), step, state, task, rows=rows)


def _write(folder: Path, step: int, state: Any, task: Any, **more: Any) -> None:
    line = {
        "step": step,
        "state": {name: _digest(leaf) for name, leaf in _leaves(state, "")},
        # Only ever a hint, at what the checkpoint may have missed.
        "task": {k: _digest(v) for k, v in _leaves(getattr(task, "__dict__", {}), "self")},
        "time": time.monotonic(),
    }
    with (folder / f"rank{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        file.write(json.dumps(line | more) + "\n")


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Arrays and plain values, of any framework's containers. Other objects are left out."""
    children: Any = ()
    if isinstance(value, type):
        return
    if isinstance(value, Mapping):
        children = value.items()
    elif hasattr(value, "state_dict"):
        children = value.state_dict().items()
    elif is_array(value) or isinstance(value, int | float | str | bytes):
        yield name, value
    elif isinstance(value, list | tuple):
        children = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif is_dataclass(value):
        children = getattr(value, "__dict__", {}).items()
    for key, child in children:
        yield from _leaves(child, f"{name}.{key}".removeprefix("."))


def _digest(leaf: Any) -> str:
    """Of the part that this rank holds."""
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
