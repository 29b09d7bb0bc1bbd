# @package _global_
# LoRA on chat JSONL: see docs/recipes/lora.md. Give it your own conversations with data.path.
defaults:
  - override /backend: torch
  - override /model: lora
  - override /task: language_model
  - override /data: chat
  - override /hooks: [answers, adapter]

data:
  path: examples/chat/orders.jsonl
  tokenizer: ${model.name}
  seq_len: 512
train:
  steps: 40
  batch_size: 4
  log_every: 5
  clip_norm: 1.0
optimizer:
  lr: 1.0e-3
  weight_decay: 0.0
schedule:
  warmup_steps: 5
checkpointer:
  every: 10
evaluator:
  every: 20
  batch_size: 4
