"""JAX, with Flax NNX, Optax and Orbax."""

from trainkeel.backends.jax.descent import Descent, LossTask, compute_dtype
from trainkeel.backends.jax.distributed import connect
from trainkeel.backends.jax.network import Network, Weights

__all__ = ["Descent", "LossTask", "Network", "Weights", "compute_dtype", "connect"]
