# @package _global_
# DPO on pairs of answers: see docs/recipes/dpo.md. Give it your own with data.path.
defaults:
  - override /backend: torch
  - override /model: lora
  - override /task: dpo
  - override /data: preferences

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/prompts/complaints.jsonl
  tokenizer: ${model.name}
train:
  steps: 12
  batch_size: 2
  log_every: 2
  clip_norm: 1.0
optimizer:
  lr: 3.0e-4
  weight_decay: 0.0
schedule:
  warmup_steps: 2
evaluator:
  batch_size: 2
