"""Causal attention, by cuDNN's fused kernel wherever that can run."""

import os
from typing import Any

import jax
import jax.numpy as jnp


def causal_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """Each is (batch, tokens, heads, features). XLA's own keeps every score for the gradient."""
    fits = mask is None and cudnn_fits(jax.local_devices()[0], q.dtype, q.shape[-1])
    kernel: Any = "cudnn" if fits else "xla"
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation=kernel)


def cudnn_fits(device: jax.Device, dtype: jnp.dtype, features: int) -> bool:
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]  # AMD's is a name
    ampere_or_later = major.isdigit() and int(major) >= 8
    # train.deterministic sets this flag. Compiling cuDNN's kernel under it has been seen to crash.
    deterministic = "--xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "")
    takes = dtype in (jnp.bfloat16, jnp.float16) and features in range(8, 129, 8)
    return ampere_or_later and takes and not deterministic
