# @package _global_
# A byte-level GPT. Give it your own files with data.path.
defaults:
  - override /data: text
  - override /model: transformer
  - override /task: language_model

train:
  steps: 500
  batch_size: 16
  clip_norm: 1.0
evaluator:
  every: 250
  batch_size: 32
