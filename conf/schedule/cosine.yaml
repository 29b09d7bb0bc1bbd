# Rises linearly to optimizer.lr, then falls to zero at the end of the run.
_target_: trainkeel.schedules.Cosine
warmup_steps: 50
