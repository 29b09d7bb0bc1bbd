# The keys of a search. hparams_search/optuna.yaml selects this, and has the space.
defaults:
  - sampler: tpe
  - _self_

_target_: trainkeel.sweep.search.Search
direction: auto # follows train.monitor; or minimize, maximize
n_trials: 20 # in all, with those of earlier starts
n_jobs: 1 # trials at a time, for the joblib and Slurm launchers
max_failure_rate: 1.0 # the share of those that may fail before the search stops
storage: null # a database's URL, such as sqlite:///optuna.db; by default, a file in the sweep folder
study_name: null # by default, from the sweep's folder and keys
params: null
