_target_: starter.jax.mnist1d.CNN
_framework_: jax
channels: 25
kernels: [5, 3, 3] # one convolution for each
