# @package _global_
# GRPO with a reward in plain Python: see docs/recipes/grpo.md.
defaults:
  - override /backend: torch
  - override /model: lora
  - override /task: grpo
  - override /data: prompts
  - override /schedule: constant

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/prompts/sums.jsonl
  tokenizer: ${model.name}
task:
  max_new_tokens: 8
train:
  steps: 12
  batch_size: 2 # prompts
  log_every: 3
  clip_norm: 1.0
  monitor: eval/reward
optimizer:
  lr: 5.0e-4
  weight_decay: 0.0
evaluator:
  batch_size: 8
