# @package _global_
# The row "MLP 256-128-100" of the Fashion-MNIST authors' table has 0.8833.
defaults:
  - override /data: fashion_mnist
  - override /model: mlp

model:
  hidden: [256, 128, 100]
train:
  epochs: 15
  log_every: 200
optimizer:
  lr: 0.002
evaluator:
  every: 2000
checkpointer:
  every: 2000
