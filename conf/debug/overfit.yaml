# @package _global_
# Trains and evaluates on one batch. If the loss doesn't get near zero, something is broken.
train:
  overfit: true
  steps: 200
  epochs: null
  log_every: 20
