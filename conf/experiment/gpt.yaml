# @package _global_
# Pretrains a GPT on your text, data.path. For a lower loss, add optimizer=muon schedule=wsd.
# See docs/recipes/gpt.md.
defaults:
  - override /data: text
  - override /model: transformer
  - override /task: language_model
  - override /hooks: samples

data:
  seq_len: 64
model:
  depth: 4
  width: 128
  heads: 4
  tie_embeddings: true
  init_std: 0.02 # larger weights drown the tied embeddings
optimizer:
  weight_decay: 0.1
  groups:
    no_decay: # norms and biases
      ndim: 1
      weight_decay: 0.0
train:
  steps: 2000
  batch_size: 12
  clip_norm: 1.0
evaluator:
  every: 500
  batch_size: 64
