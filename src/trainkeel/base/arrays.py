"""Reading NumPy, JAX and torch arrays on the host, with no device collective.

Arrays are told apart by their public attributes, so that no framework is imported.
"""

from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    from trainkeel.cluster.peers import Peers

Piece = tuple[tuple[int, ...], np.ndarray]  # where it starts, and its values


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def spans_ranks(value: Any) -> bool:
    """Whether this is one array that belongs to several processes, replicated or sharded."""
    return hasattr(value, "device_mesh") or not getattr(value, "is_fully_addressable", True)


def to_numpy(value: Any) -> np.ndarray:
    """An array that this process holds whole. Waits for the device work that makes it."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    try:
        return value.numpy(force=True)
    except TypeError:  # torch can't hand over bfloat16 or 8-bit floats
        dtype = getattr(ml_dtypes, str(value.dtype).removeprefix("torch."))
        return value.float().numpy(force=True).astype(dtype)


def widen(array: np.ndarray) -> np.ndarray:
    return array.astype(np.int64 if array.dtype.kind in "biu" else np.float64)


def like(example: Any, array: np.ndarray) -> Any:
    """`array` as the same kind of array as `example`, on the same device."""
    if hasattr(example, "detach"):
        on_host = example.new_empty(0, device="cpu").double()
        if array.dtype.kind in "biu":
            on_host = on_host.long()
        result = on_host.new_tensor(widen(array))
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


def fetch(value: Any, peers: "Peers", label: str) -> np.ndarray:
    """The whole of any array. All ranks must call this for one that is sharded across them."""
    if not spans_ranks(value):
        return to_numpy(value)
    if hasattr(value, "device_mesh"):
        if all(placement.is_replicate() for placement in value.placements):
            return to_numpy(value.to_local())
        local = _torch_pieces(value)
    elif value.is_fully_replicated:
        return np.asarray(value.addressable_data(0))
    else:
        local = _jax_pieces(value)
    pieces = peers.fold(f"fetch {label}", local, list.__add__)
    whole = np.empty(tuple(value.shape), pieces[0][1].dtype)
    if sum(piece.size for _, piece in pieces) != whole.size:
        raise ValueError(f"{label} has shards on ranks outside this group")
    for start, piece in pieces:
        whole[tuple(slice(i, i + n) for i, n in zip(start, piece.shape, strict=True))] = piece
    return whole


def _jax_pieces(value: Any) -> list[Piece]:
    return [
        (tuple(span.start or 0 for span in shard.index), np.asarray(shard.data))
        for shard in value.addressable_shards
        if shard.replica_id == 0
    ]


def _torch_pieces(value: Any) -> list[Piece]:
    mesh = value.device_mesh
    start, size = [0] * value.ndim, list(value.shape)
    for placement, ranks, at in zip(
        value.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        if placement.is_shard():  # cut as torch.chunk does
            axis = placement.dim
            chunk = -(-size[axis] // ranks)
            start[axis] += min(at * chunk, size[axis])
            size[axis] = max(0, min(chunk, size[axis] - at * chunk))
        elif not placement.is_replicate():
            raise ValueError(f"can't read a DTensor placed as {placement}: redistribute it first")
        elif at > 0:
            return []
    return [(tuple(start), to_numpy(value.to_local()))]
