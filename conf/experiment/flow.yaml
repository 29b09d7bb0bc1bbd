# @package _global_
# Flow matching on images, on either backend: see docs/recipes/flow.md. To see its samples, add
# logger=tensorboard or logger=wandb.
defaults:
  - override /model: unet
  - override /task: flow
  - override /hooks: ema

train:
  steps: 1500
  batch_size: 32
  log_every: 100
  clip_norm: 1.0
  monitor: eval/ema/loss
optimizer:
  lr: 0.007
evaluator:
  every: 500
