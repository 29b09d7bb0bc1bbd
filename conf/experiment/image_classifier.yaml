# @package _global_
# Trains a new head on a pretrained ResNet-18, and then all of it at a lower rate: see
# docs/recipes/image-classifier.md.
defaults:
  - override /backend: torch
  - override /model: null
  - override /data: image_folder

model:
  _target_: starter.torch.image_classifier.from_timm
  _framework_: torch
  _needs_: { timm: timm }
  name: resnet18.a1_in1k # any of timm.list_pretrained(), or local-dir:FOLDER
data:
  size: 224
  flip: true
optimizer:
  lr: 0.005
  groups:
    head:
      match: fc.* # in other networks, head.* or classifier.*
    body:
      match: "*"
      frozen: true
hooks:
  thaw:
    _target_: starter.torch.thaw.Thaw
    after: 100 # steps in which only the head trains
    lr_scale: 0.2 # on every rate from then on
train:
  steps: 400
  batch_size: 32
  log_every: 20
  monitor: eval/accuracy
schedule:
  warmup_steps: 10
checkpointer:
  keep: 1
evaluator:
  every: 100
  batch_size: 64
