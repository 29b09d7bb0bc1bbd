# A moving average of the weights. Logs eval/ema/..., and writes ema.safetensors.
ema:
  _target_: starter.hooks.ema.Ema
  decay: 0.99 # how much of the average each step keeps
  every: 1 # steps between updates; more is quicker for a small model
