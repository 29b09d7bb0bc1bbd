_target_: trainkeel.backends.${backend.framework}.optimizers.sgd
lr: 0.05
weight_decay: 0.0 # added to the gradient
momentum: 0.9
