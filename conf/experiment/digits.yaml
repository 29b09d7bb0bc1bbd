# @package _global_
# The default job, spelt out as a pattern for experiments of your own.
defaults:
  - override /data: digits
  - override /model: mlp

train:
  steps: 1000
optimizer:
  lr: 0.003
