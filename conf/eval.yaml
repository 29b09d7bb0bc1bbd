# eval.py and trainkeel predict start from the run's own config.yaml. A group chosen here replaces
# the run's.
defaults:
  - _self_
  - hydra_settings
  - checkpointer: null
  - backend: null
  - model: null
  - task: null
  - data: null
  - evaluator: null
  - data_readiness: null

run:
  dir: null # the run to evaluate; with run.remote=URL, it may be left out

checkpoint: last # or best, a step, or the name of an export, such as ema
output: null # a JSON file for the step and the metrics; for predict, a .csv or .jsonl file
