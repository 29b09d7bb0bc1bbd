# Continues after a kill, and keeps finished results.
defaults: [none, _self_]

_target_: trainkeel.safety.CheckpointedEvaluator
save_every: 50 # batches
