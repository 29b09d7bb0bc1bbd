"""Weights as safetensors files, under the backend's own names."""

import json
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from trainkeel.base.errors import UsageError
from trainkeel.base.files import replacing

log = logging.getLogger(__name__)

Named = Iterable[tuple[str, np.ndarray]]

# What torch.compile and DistributedDataParallel add to the names of a model that they wrap.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")
_FLOAT8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def digest_weights(weights: Named) -> str:
    digest = xxhash.xxh3_128()
    for name, array in weights:
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def export_weights(weights: Named, path: Path | None, tag: str) -> None:
    """All ranks go through `weights`, which may gather each array. The one with a path writes."""
    arrays = {name: _storable(array) for name, array in weights if path}
    if path:
        with replacing(path) as draft:
            save_file(arrays, draft, metadata={"format": tag})
            draft.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private


def matching_weights(
    path: Path, arrays: Mapping[str, Any], aliases: Mapping[str, list[str]]
) -> dict[str, np.ndarray]:
    """The file's arrays that fit the model's `arrays`. All others, on either side, are reported.

    A key of `aliases` that isn't in `arrays` is taken in any shape.
    """
    fitting: dict[str, np.ndarray] = {}
    problems: dict[str, list[str]] = defaultdict(list)
    try:
        with safe_open(path, framework="np") as file:
            keys, spellings = file.keys(), defaultdict(list)
            for key in keys:
                spellings[_WRAPPERS.sub("", key)].append(key)
            known, unused = set(keys), set(keys)
            for name in {**arrays, **aliases}:
                names = [_WRAPPERS.sub("", other) for other in (name, *aliases.get(name, ()))]
                found = [key for other in dict.fromkeys(names) for key in spellings[other]]
                # A model may have both `weight` and `module.weight` of its own.
                found = [key for key in found if key not in arrays or key in names[1:]]
                found = [name, *found] if name in arrays and name in known else found
                unused.difference_update(found)
                values = [_read(file, path, key) for key in found]
                fitting[name], problem = _choose(values, arrays.get(name))
                problems[problem].append(name)
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"Can't read {path} ({error}). run.init_from takes a run folder or a .safetensors file."
        ) from None
    fitting = {name: value for name, value in fitting.items() if value is not None}
    if not fitting:
        raise UsageError(
            f"No weight in {path} fits the model: it has {_some(keys)}, and the model has "
            f"{_some(arrays)}. Check the model and the backend."
        )
    for problem, odd in (problems | {"not in the model, so ignored": list(unused)}).items():
        if problem and odd:
            log.warning(f"run.init_from: {problem}: {_some(odd, 20)}")
    return fitting


def _choose(values: list[np.ndarray], target: Any) -> tuple[Any, str]:
    """Which of the file's values for one array is loaded, if any, and what is amiss."""
    if not values:
        return None, "not in the file, so freshly initialised"
    value = values[0]
    if target is None:
        return value, ""
    dtype, shape = str(target.dtype).removeprefix("torch."), tuple(target.shape)
    if dtype.startswith("complex") and (value.dtype, value.shape) == (np.float64, (*shape, 2)):
        value = value.view(np.complex128)[..., 0]
    if value.shape != shape:
        return None, "of another shape in the file, so freshly initialised"
    if any(other.tobytes() != values[0].tobytes() for other in values[1:]):
        return value, "tied in the model but not in the file, so taken from the first name"
    if dtype != value.dtype.name and _loses_digits(value, dtype):
        return value, f"{value.dtype} in the file, so rounded to the model's {dtype}"
    return value, ""


def _loses_digits(value: np.ndarray, dtype: str) -> bool:
    with warnings.catch_warnings(action="ignore"):  # NumPy's own, of the same loss
        return value.astype(dtype).astype(value.dtype).tobytes() != value.tobytes()


def _storable(array: np.ndarray) -> np.ndarray:
    """safetensors has no complex128, so its two parts go along a last axis."""
    array = np.asarray(array, order="C")
    return array[..., None].view(np.float64) if array.dtype == np.complex128 else array


def _read(file: Any, path: Path, key: str) -> np.ndarray:
    part = file.get_slice(key)
    if (dtype := _FLOAT8.get(part.get_dtype())) is None:
        return file.get_tensor(key)
    with path.open("rb") as raw:  # safetensors writes these from NumPy, but can't read them
        header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
        start, end = header[key]["data_offsets"]
        return (
            np.fromfile(raw, np.uint8, end - start, offset=start)
            .view(dtype)
            .reshape(part.get_shape())
        )


def _some(names: Iterable[str], most: int = 3) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
