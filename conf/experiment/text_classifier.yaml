# @package _global_
# Fine-tunes DistilBERT on a table of texts and labels: see docs/recipes/text-classifier.md.
defaults:
  - override /backend: torch
  - override /model: null
  - override /data: null
  - override /schedule: linear

model:
  _target_: starter.torch.text_classifier.encoder
  _framework_: torch
  _needs_: { transformers: transformers }
  name: distilbert/distilbert-base-uncased # on the Hugging Face Hub, or a save_pretrained folder
  dtype: float32 # these three are as for model=pretrained
  config: {}
  from_scratch: false
task:
  _target_: starter.torch.text_classifier.ClassifyText
data:
  _target_: starter.data.labelled_text.labelled_text
  _needs_: { pyarrow: files }
  path: ??? # a CSV, TSV, JSONL or Parquet file, or a folder of them
  text: text # the columns' names, or their positions from 0
  label: label
  eval_path: null # by default, part of each class is held out to choose the best step
  eval_fraction: 0.1
  test_path: null # and another part to test on
  test_fraction: 0.1
  tokenizer: ${model.name}
  max_length: 128 # tokens; a longer text loses its end
  missing: refuse # or drop the rows that have no label
  header: auto # or true or false
  quoting: auto # false if a quote is just a character, as in many TSV files
  ignore_case: null # whether Spam and spam are one class; asked for if the file has both
  encoding: null # such as cp1252, for a file that isn't in UTF-8
train:
  epochs: 3
  batch_size: 16
  log_every: 10
  clip_norm: 1.0
  monitor: eval/accuracy
optimizer:
  lr: 5.0e-5
schedule:
  warmup_steps: 10
checkpointer:
  keep: 1 # each is three times the model's size
evaluator:
  every: 100
  batch_size: 32
  final_sets: [test]
