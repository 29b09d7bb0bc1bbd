"""Weights as safetensors files, under the backend's own names.

A file is read and written one array at a time, since the library's calls hold them all.
"""

import json
import logging
import re
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from trainkeel.base.arrays import dtype_named
from trainkeel.base.errors import RunError, UsageError, listed
from trainkeel.base.files import replacing

log = logging.getLogger(__name__)

# What torch.compile and DistributedDataParallel add to the names of a model that they wrap.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")

Named = Iterable[tuple[str, np.ndarray]]

PIECE_BYTES = 16 * 2**20
# In the library's order in a file. The widest come first, so that every array is aligned.
_CODES = {
    "uint64": "U64", "int64": "I64", "float64": "F64", "complex64": "C64",
    "float32": "F32", "uint32": "U32", "int32": "I32",
    "bfloat16": "BF16", "float16": "F16", "uint16": "U16", "int16": "I16",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int8": "I8", "uint8": "U8",
    "bool": "BOOL",
}  # fmt: skip
_TYPES = {code: name for name, code in _CODES.items()}


def _write_arrays(arrays: Named, path: Path, metadata: dict[str, str]) -> None:
    """The header comes first and needs every shape, so the arrays wait in a second file."""
    with (
        SpooledTemporaryFile(PIECE_BYTES, dir=str(path.parent)) as waiting,
        path.open("wb") as file,
    ):
        found, order = [], list(_TYPES)
        for name, array in arrays:
            if (code := _CODES.get(array.dtype.name)) is None:
                raise RunError(f"{name} is {array.dtype}, which a safetensors file can't hold")
            found.append((order.index(code), name, array.shape, waiting.tell(), array.nbytes))
            flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
            for start in range(0, flat.nbytes, PIECE_BYTES):
                waiting.write(flat.view(np.uint8)[start : start + PIECE_BYTES].data)
        found.sort()
        header: dict[str, object] = {"__metadata__": metadata}
        end = 0
        for kind, name, shape, _, size in found:
            header[name] = {"dtype": order[kind], "shape": shape, "data_offsets": [end, end + size]}
            end += size
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        for *_, start, size in found:
            waiting.seek(start)
            for done in range(0, size, PIECE_BYTES):
                file.write(waiting.read(min(PIECE_BYTES, size - done)))


class _WeightsFile(Mapping[str, np.ndarray]):
    """Reads an array each time that it is asked for, and keeps none.

    The file stays open, so another one that takes its name changes nothing.
    """

    def __init__(self, path: Path) -> None:
        with safe_open(path, framework="np") as checked:
            self.stored = checked.keys()
        # By the model's name: the file's key, and whether the array is stored in two parts.
        self.chosen: dict[str, tuple[str, bool]] = {}
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        length = int.from_bytes(self._file.read(8), "little")
        self._header, self._start = json.loads(self._file.read(length)), 8 + length

    def read(self, key: str, mapped: bool = False) -> np.ndarray:
        """Of a large `mapped` array, only what is looked at is read."""
        entry = self._header[key]
        if entry["dtype"] not in _TYPES:
            raise SafetensorError(f"NumPy has no type for {key}, which is {entry['dtype']}")
        start, end = (self._start + offset for offset in entry["data_offsets"])
        data: np.ndarray
        if mapped and end - start > 2**20:
            data = np.memmap(self._file, np.uint8, "r", start, end - start)
        else:
            self._file.seek(start)
            data = np.fromfile(self._file, np.uint8, end - start)
        return data.view(dtype_named(_TYPES[entry["dtype"]])).reshape(entry["shape"])

    def __getitem__(self, name: str) -> np.ndarray:
        key, in_parts = self.chosen[name]
        return _joined(self.read(key)) if in_parts else self.read(key)

    def __contains__(self, name: object) -> bool:
        return name in self.chosen

    def __iter__(self) -> Iterator[str]:
        return iter(self.chosen)

    def __len__(self) -> int:
        return len(self.chosen)


def digest_weights(weights: Named) -> str:
    digest = xxhash.xxh3_128()
    for name, array in weights:
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def export_weights(weights: Named, path: Path | None, tag: str) -> None:
    """All ranks go through `weights`, which may gather each array. The one with a path writes."""
    if path:
        with replacing(path) as draft:
            _write_arrays(((k, _storable(array)) for k, array in weights), draft, {"format": tag})
    else:
        for _ in weights:
            pass


def matching_weights(
    path: Path, arrays: Mapping[str, Any], aliases: Mapping[str, list[str]]
) -> Mapping[str, np.ndarray]:
    """Returns the file's arrays that fit the model's `arrays`, and warns of all others.

    A key of `aliases` that isn't in `arrays` is taken in any shape.
    """
    problems: dict[str, list[str]] = defaultdict(list)
    try:
        file = _WeightsFile(path)
        keys, spellings = file.stored, defaultdict(list)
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
            values = [file.read(key, mapped=True) for key in found]
            fits, problem = _judge(values, arrays.get(name))
            if fits:
                file.chosen[name] = found[0], _is_in_parts(values[0], arrays.get(name))
            problems[problem].append(name)
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"Can't read {path} ({error}). run.init_from takes a run folder or a .safetensors file."
        ) from None
    if not file:
        raise UsageError(
            f"No weight in {path} fits the model: it has {listed(sorted(keys), 3)}, and the "
            f"model has {listed(sorted(arrays), 3)}. Check the model and the backend."
        )
    for problem, odd in (problems | {"not in the model, so ignored": list(unused)}).items():
        if problem and odd:
            log.warning(f"run.init_from: {problem}: {listed(sorted(odd), 20)}")
    return file


def _judge(values: list[np.ndarray], target: Any) -> tuple[bool, str]:
    """Whether the first of the file's values for one array is loaded, and what is wrong."""
    if not values:
        return False, "not in the file, so freshly initialised"
    if target is None:
        return True, ""
    value = _joined(values[0]) if _is_in_parts(values[0], target) else values[0]
    dtype = str(target.dtype).removeprefix("torch.")
    if value.shape != tuple(target.shape):
        return False, "of another shape in the file, so freshly initialised"
    if any(other.tobytes() != values[0].tobytes() for other in values[1:]):
        return True, "tied in the model but not in the file, so taken from the first name"
    if dtype != value.dtype.name and _loses_digits(value, dtype):
        return True, f"{value.dtype} in the file, so rounded to the model's {dtype}"
    return True, ""


def _loses_digits(value: np.ndarray, dtype: str) -> bool:
    with warnings.catch_warnings(action="ignore"):  # NumPy's own, of the same loss
        return value.astype(dtype_named(dtype)).astype(value.dtype).tobytes() != value.tobytes()


def _storable(array: np.ndarray) -> np.ndarray:
    """safetensors has no complex128, so its two parts go along a last axis."""
    array = np.asarray(array, order="C")
    return array[..., None].view(np.float64) if array.dtype == np.complex128 else array


def _is_in_parts(value: np.ndarray, target: Any) -> bool:
    is_complex = target is not None and "complex" in str(target.dtype)
    return is_complex and (value.dtype, value.shape) == (np.float64, (*target.shape, 2))


def _joined(parts: np.ndarray) -> np.ndarray:
    return parts.view(np.complex128)[..., 0]
