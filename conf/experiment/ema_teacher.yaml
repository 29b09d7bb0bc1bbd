# @package _global_
# A train step with a second set of weights: see starter/jax/ema_teacher.py.
defaults:
  - override /backend: jax
  - override /task: ema_teacher
