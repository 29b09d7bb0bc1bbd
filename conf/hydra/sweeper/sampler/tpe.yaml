_target_: optuna.samplers.TPESampler
seed: null
n_startup_trials: 5 # random ones
n_ei_candidates: 24
multivariate: null
