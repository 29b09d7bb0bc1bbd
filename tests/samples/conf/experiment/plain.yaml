# @package _global_
defaults:
  - override /backend: plain
  - override /checkpointer: none

checkpointer:
  store:
    _target_: tests.samples.plain.NpyStore
model:
  _target_: tests.samples.plain.unused
optimizer:
  _target_: tests.samples.plain.learning_rate
task:
  _target_: tests.samples.plain.Softmax
