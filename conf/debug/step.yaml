# @package _global_
# One step and one eval batch: does everything fit together?
train:
  steps: 1
  epochs: null
evaluator:
  max_examples: ${evaluator.batch_size}
