# Rises linearly to optimizer.lr, then falls linearly to zero at the end of the run.
_target_: trainkeel.schedules.Linear
warmup_steps: 50
