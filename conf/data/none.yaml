# No data set, for a task that makes its own batches. A batch has `index`, which numbers its examples.
_target_: starter.data.numbers.numbers
eval_examples: 1024
