# @package _global_
# Copy this to default.yaml, which git ignores, for settings that belong to one machine.
cluster:
  stall_timeout: 1800
