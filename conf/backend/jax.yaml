# @package _global_
defaults:
  - override /checkpointer: orbax

backend:
  _target_: trainkeel.backends.jax.runtime.JaxRuntime
  framework: jax # chooses among the models, tasks and optimizers
  compile_cache: true # keep compiled code in the user's cache; or false, or a folder
  steps_per_call: 16 # the most in one dispatch, for a small model with no convolution on one device
  x64: false # let JAX hold float64 and int64, which it otherwise narrows to 32 bits
  tpu_pod: false # let JAX find the other hosts of a Cloud TPU slice
