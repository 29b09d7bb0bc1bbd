# Shared by train.yaml and eval.yaml. trainkeel makes the run folder and the logs itself, once the
# config has been checked, so Hydra is told to write nothing.
defaults:
  - override hydra/job_logging: none

hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
  help:
    app_name: trainkeel
