# Shared by train.yaml and eval.yaml. trainkeel makes the run folder and the logs itself, once the
# config has been checked, so Hydra is told to write nothing.
defaults:
  - override hydra/job_logging: none

hydra:
  run:
    dir: .
  sweep:
    dir: sweeps # stands for a new folder under sweeps/; name one to continue that sweep
    subdir: . # each job's folder is named from its overrides
  callbacks:
    detect_sweep:
      _target_: trainkeel.config.compose.DetectSweep
  output_subdir: null
  job:
    chdir: false
  help:
    app_name: trainkeel
