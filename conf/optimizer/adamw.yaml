_target_: trainkeel.backends.${backend.framework}.optimizers.adamw
lr: 0.003
weight_decay: 0.01 # decoupled, on all parameters
b1: 0.9
b2: 0.999
eps: 1.0e-8
