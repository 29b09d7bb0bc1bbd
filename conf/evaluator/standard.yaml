# Starts again from the first example after a kill.
defaults: [none, _self_]

_target_: trainkeel.safety.Evaluator
