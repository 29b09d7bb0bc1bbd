_target_: starter.jax.mnist1d.ResidualMLP
_framework_: jax
width: 100
