# @package _global_
# One job of the table in docs/recipes/mnist1d.md, which also makes the data file.
defaults:
  - override /data: arrays
  - override /model: mnist1d/cnn

data:
  path: mnist1d.npz
train:
  steps: 5000
  batch_size: 100
  log_every: 250
  data_on_device: true
  monitor: eval/accuracy
optimizer:
  lr: 0.03
  weight_decay: 0.1
evaluator:
  batch_size: 500
  final_sets: [test]
