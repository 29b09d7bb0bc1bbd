# @package _global_
# Traces a short run to profile/ in the run folder. Open the trace in Perfetto.
train:
  profile: true
  steps: 20
  epochs: null
evaluator:
  max_examples: ${evaluator.batch_size}
