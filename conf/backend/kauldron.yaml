# @package _global_
defaults:
  - override /checkpointer: orbax

backend:
  _target_: trainkeel.backends.kauldron.runtime.start
  _needs_: {kauldron: kauldron}
  framework: jax # chooses among the models, tasks and optimizers
  compile_cache: true # keep compiled code in the user's cache; or false, or a folder
  tpu_pod: false # let JAX find the other hosts of a Cloud TPU slice
