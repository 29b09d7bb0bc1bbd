# @package _global_
# Raises in the operation that makes the first NaN, with its traceback.
train:
  check_nans: true
  log_every: 1
