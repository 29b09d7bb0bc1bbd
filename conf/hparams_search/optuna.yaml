# @package _global_
# Searches for the best train.monitor. Needs the optuna extra. Copy this file for a search of your own.
defaults:
  - override /hydra/sweeper: optuna
  - override /hydra/sweeper/sampler: tpe

hydra:
  mode: MULTIRUN
  sweeper:
    direction: auto # follows train.monitor; or minimize, maximize
    n_trials: 20
    n_jobs: 1 # trials at a time, for the joblib and Slurm launchers
    max_failure_rate: 1.0 # a trial that fails is left out, and the search goes on
    sampler:
      seed: 0 # a search that is continued asks for the same trials again, and skips those it has
    params:
      optimizer.lr: tag(log, interval(0.0001, 0.03))
      optimizer.weight_decay: tag(log, interval(0.00001, 0.1))
