# @package _global_
# Fine-tunes distilgpt2, or any model.name. Give it your own text with data.path.
defaults:
  - override /backend: torch
  - override /model: pretrained
  - override /task: language_model
  - override /data: text

data:
  tokenizer: ${model.name}
train:
  steps: 200
  batch_size: 8
  log_every: 10
  clip_norm: 1.0
optimizer:
  lr: 5.0e-5
schedule:
  warmup_steps: 10
checkpointer:
  every: 100
  keep: 1 # each is three times the model's size
evaluator:
  every: 100
  batch_size: 8
