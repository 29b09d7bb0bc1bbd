# @package _global_
# Fine-tunes T5, or any encoder-decoder as model.name: see docs/recipes/seq2seq.md.
defaults:
  - override /backend: torch
  - override /model: pretrained
  - override /task: seq2seq
  - override /data: seq2seq

model:
  name: google-t5/t5-small
data:
  path: examples/prompts/dates.jsonl
  tokenizer: ${model.name}
train:
  steps: 60
  batch_size: 8
  log_every: 10
  clip_norm: 1.0
optimizer:
  lr: 1.0e-3
  weight_decay: 0.0
schedule:
  warmup_steps: 5
checkpointer:
  keep: 1 # each is three times the model's size
evaluator:
  batch_size: 32
