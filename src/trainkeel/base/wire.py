"""Plain data as bytes, for messages between ranks and for saved progress, without pickle.

Plain data is None, bool, int, float, str, bytes, NumPy numbers and arrays, and lists, tuples and
dicts of these.
"""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
import xxhash

from trainkeel.base.arrays import dtype_named

_TUPLE, _BIG_INT, _ARRAY, _SCALAR = range(4)


def encode(value: Any) -> bytes:
    return msgpack.packb(value, default=_extend, strict_types=True)


def decode(data: bytes) -> Any:
    """Raises ValueError if the data is malformed."""
    try:
        return msgpack.unpackb(data, ext_hook=_restore, strict_map_key=False)
    except (ValueError, TypeError) as error:
        raise ValueError(f"malformed data ({type(error).__name__}: {error})") from error


def seal(value: Any) -> bytes:
    """Encodes `value` for a file, after a checksum that shows whether the file is intact."""
    content = encode(value)
    return xxhash.xxh3_128_digest(content) + content


def unseal(data: bytes) -> Any:
    """Returns the value that `seal` was given, or None if the data is damaged."""
    return decode(data[16:]) if data[:16] == xxhash.xxh3_128_digest(data[16:]) else None


def digest(value: Any) -> str:
    """Returns a hash that ignores the order of dict keys."""
    return xxhash.xxh3_128_hexdigest(encode(_sorted(value)))


def is_numeric(dtype: np.dtype) -> bool:
    # bfloat16 and the 8-bit floats have the kind of raw bytes.
    return dtype.kind in "biufc" or "float" in dtype.name


def _sorted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value, key=encode)}
    if isinstance(value, list | tuple):
        return [_sorted(item) for item in value]
    return value


def _extend(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and is_numeric(value.dtype):
        native = value.astype(value.dtype.newbyteorder("="), copy=False)
        code = _ARRAY if isinstance(value, np.ndarray) else _SCALAR
        return msgpack.ExtType(code, encode([value.dtype.name, [*value.shape], native.tobytes()]))
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, encode(list(value)))
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INT, hex(value).encode())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str(value)
    raise TypeError(f"a {type(value).__name__} is not plain data (numbers, text, arrays, dicts)")


def _restore(code: int, data: bytes) -> Any:
    if code == _TUPLE:
        return tuple(decode(data))
    if code == _BIG_INT:
        return int(data, 16)
    if code not in (_ARRAY, _SCALAR):
        raise ValueError(f"unknown type code {code}")
    dtype, shape, content = decode(data)
    array = np.frombuffer(content, dtype_named(dtype)).reshape(shape).copy()
    return array if code == _ARRAY else array[()]
