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
  - logger: null

run:
  dir: null # the run to evaluate; with run.remote=URL, it may be left out

checkpoint: last # or best, a step, or the name of an export, such as ema
output: null # a JSON file for the step and the metrics; for predict, a .csv or .jsonl file
follow: false # score each checkpoint of a running job, and end when that job does
follow_timeout: null # seconds to wait for a job that shows no life: 60, or 3600 for it to begin
