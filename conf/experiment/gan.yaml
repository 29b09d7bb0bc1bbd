# @package _global_
# A train step with two optimizers: see starter/torch/gan.py. To see its images, add
# logger=tensorboard or logger=wandb.
defaults:
  - override /backend: torch
  - override /model: generator
  - override /task: gan

train:
  steps: 2000
  batch_size: 64
  log_every: 200
  monitor: eval/distance
optimizer:
  lr: 0.001
  b1: 0.5
  weight_decay: 0.0
