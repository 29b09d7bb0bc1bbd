# @package _global_
# The row "2 Conv+pooling" of the Fashion-MNIST authors' table has 0.916.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn

train:
  epochs: 5
  log_every: 200
evaluator:
  every: 1000
checkpointer:
  every: 1000
