# Stays at optimizer.lr, so a larger train.steps can extend the run.
_target_: trainkeel.schedules.Constant
warmup_steps: 0
