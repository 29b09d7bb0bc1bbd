# To look: tensorboard --logdir runs
tensorboard:
  _target_: trainkeel.loggers.tensorboard.TensorBoardLogger
  _needs_: {tensorboard: tensorboard}
