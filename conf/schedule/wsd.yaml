# Warm-up, stable, decay: rises to optimizer.lr, holds it, and falls linearly to zero at the end.
_target_: trainkeel.schedules.Wsd
warmup_steps: 50
decay_steps: null # by default, the last 30% of the run
