"""Weights as safetensors files, under the backend's own names."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from trainkeel.base.errors import UsageError
from trainkeel.base.files import replacing

log = logging.getLogger(__name__)

Named = Iterable[tuple[str, np.ndarray]]


def digest_weights(weights: Named) -> str:
    digest = xxhash.xxh3_128()
    for name, array in weights:
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def export_weights(weights: Named, path: Path | None, tag: str) -> None:
    """All ranks go through `weights`, which may gather each array. The one with a path writes."""
    arrays = {name: np.asarray(array, order="C") for name, array in weights if path}
    if path:
        with replacing(path) as draft:
            save_file(arrays, draft, metadata={"format": tag})
            draft.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private


def matching_weights(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The file's arrays that fit the model. All others, on either side, are reported."""
    try:
        with safe_open(path, framework="np") as file:
            names = file.keys()
            found = {name: tuple(file.get_slice(name).get_shape()) for name in names}
            fitting = {
                name: file.get_tensor(name) for name in found if shapes.get(name) == found[name]
            }
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"Can't read {path} ({error}). run.init_from takes a run folder or a .safetensors file."
        ) from None
    if not fitting:
        raise UsageError(
            f"No weight in {path} fits the model: it has {_some(found)}, and the model has "
            f"{_some(shapes)}. Check the model and the backend."
        )
    left = shapes.keys() - fitting.keys()
    for problem, odd in {
        "not in the file, so freshly initialised": left - found.keys(),
        "of another shape in the file, so freshly initialised": left & found.keys(),
        "not in the model, so ignored": found.keys() - shapes.keys(),
    }.items():
        if odd:
            log.warning(f"run.init_from: {problem}: {_some(odd, 20)}")
    return fitting


def _some(names: Iterable[str], most: int = 3) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
