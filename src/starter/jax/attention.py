"""Causal attention, by cuDNN's fused kernel wherever that can run."""

import os
from functools import partial

import jax
import jax.numpy as jnp


def causal_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """Each is (batch, tokens, heads, features)."""
    device, attend = jax.local_devices()[0], partial(jax.nn.dot_product_attention, is_causal=True)
    if mask is not None or not cudnn_fits(device, q.dtype, q.shape[-1]):
        # XLA's attention keeps every score for the gradient, unless it computes them again.
        return (attend if device.platform == "cpu" else jax.checkpoint(attend))(q, k, v, mask=mask)
    attend, mesh = partial(attend, implementation="cudnn"), jax.typeof(q).sharding.mesh
    if mesh.size > 1 and mesh.are_all_axes_auto:
        # JAX's own partitioning of the kernel puts a pointer into the program, and so every
        # restart would miss the compilation cache.
        rows = jax.P(mesh.axis_names if len(q) % mesh.size == 0 else None)
        attend = jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return attend(q, k, v)


def cudnn_fits(device: jax.Device, dtype: jnp.dtype, features: int) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's is a name
    ampere_or_later = major.isdigit() and int(major) >= 8
    # train.deterministic sets this flag. Compiling cuDNN's kernel under it has been seen to crash.
    deterministic = "--xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "")
    takes = dtype in (jnp.bfloat16, jnp.float16) and features in range(8, 129, 8)
    return ampere_or_later and takes and not deterministic
