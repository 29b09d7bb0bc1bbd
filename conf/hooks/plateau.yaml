# Lowers the learning rate when a metric stops improving, as torch's ReduceLROnPlateau does.
plateau:
  _target_: starter.hooks.plateau.Plateau
  metric: eval/loss
  mode: min # or max
  patience: 2 # evaluations with no improvement that are tolerated
  factor: 0.5 # on the rate, after one more
  threshold: 1.0e-4 # the least change, relative to the best, that is an improvement
