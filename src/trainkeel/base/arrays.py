"""Reading NumPy, JAX and torch arrays on the host, with no device collective.

Arrays are told apart by their public attributes, so that no framework is imported.
"""

import sys
from typing import Any

import numpy as np


def is_array(value: Any) -> bool:
    """An nnx.Rngs has every attribute, each a function that draws a key."""
    return hasattr(value, "shape") and hasattr(value, "dtype") and not callable(value.shape)


def spans_ranks(value: Any) -> bool:
    """Whether this is one array that belongs to several processes, replicated or sharded."""
    return hasattr(value, "device_mesh") or not getattr(value, "is_fully_addressable", True)


def to_numpy(value: Any, copy: bool = True) -> np.ndarray:
    """Converts an array that this process holds whole, once the device has computed it.

    Without `copy`, NumPy shares a torch tensor's memory, which can then never be resized.
    """
    if not hasattr(value, "detach"):
        return np.asarray(value)
    value = value.clone() if copy and getattr(value, "is_cpu", False) else value
    try:
        return value.numpy(force=True)
    except TypeError:  # torch can't hand over bfloat16 or 8-bit floats
        dtype = dtype_named(str(value.dtype).removeprefix("torch."))
        return value.float().numpy(force=True).astype(dtype)


def dtype_named(name: str) -> np.dtype:
    if name not in np.sctypeDict:  # the import takes up to a second, and most jobs don't need it
        import ml_dtypes  # noqa: F401 (teaches NumPy names such as "bfloat16")
    return np.dtype(name)


def widen(array: np.ndarray) -> np.ndarray:
    whole = array.dtype.kind in "biu" and (array.dtype != np.uint64 or (array < 2**63).all())
    return array.astype(np.int64 if whole else complex if array.dtype.kind == "c" else float)


def at_least_32_bits(array: Any) -> Any:
    """bfloat16 can't count past 256, and a product of two bytes overflows."""
    if array.dtype.itemsize >= 4 or "bool" in str(array.dtype):
        return array
    return array.float() if hasattr(array, "detach") else array.astype(np.float32)


def zero_unweighted(array: Any, weights: Any) -> Any:
    """Returns `array` with 0 wherever the weight is 0, since 0 times NaN is NaN."""
    if hasattr(array, "detach"):
        weights = weights if hasattr(weights, "detach") else array.new_tensor(weights != 0)
        # `weights == 0` would convert the 0 to a tensor, which a small model's step feels.
        return array.masked_fill(weights.logical_not(), 0) if array.is_floating_point() else array
    if "float" not in str(array.dtype):
        return array
    on_device = array if isinstance(weights, np.ndarray | np.generic) else weights
    return on_device.__array_namespace__().where(weights == 0, 0, array)


def like(example: Any, array: np.ndarray) -> Any:
    """Returns `array` in the framework of `example`, and on its device."""
    if hasattr(example, "detach"):
        result = sys.modules["torch"].from_numpy(widen(array))
        if array.dtype == to_numpy(example.new_empty(0)).dtype:
            result = result.to(example.dtype)
        return result.to(example.device)
    if hasattr(example, "addressable_shards"):
        jnp = example.__array_namespace__()
        result = jnp.asarray(array.astype(jnp.result_type(array.dtype)))
        if array.dtype.kind in "iu" and not np.array_equal(result, array):
            raise OverflowError(f"{array} doesn't fit JAX's {result.dtype}: pass a NumPy array")
        return result
    return array
