# @package _global_
defaults:
  - override /checkpointer: orbax

backend:
  _target_: trainkeel.backends.kauldron.runtime.start
  _needs_: {kauldron: kauldron}
  framework: jax # chooses among the models, tasks and optimizers
  config: null # your own Kauldron config file, in place of model, task, data and optimizer
  cfg: {} # overrides for that file, such as +backend.cfg.model.features=64
  compile_cache: true # keep compiled code in the user's cache; or false, or a folder
  steps_per_call: 16 # as on JAX; not for a config file
  x64: false # let JAX hold float64 and int64, which it otherwise narrows to 32 bits
  tpu_pod: false # let JAX find the other hosts of a Cloud TPU slice
