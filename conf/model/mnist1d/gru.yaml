_target_: starter.jax.mnist1d.GRU
_framework_: jax
width: 6 # in each direction
