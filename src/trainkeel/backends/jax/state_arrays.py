from trainkeel.backends.jax.arrays import JaxArrays as JaxArrays
