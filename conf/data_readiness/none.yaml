# Each rank goes on as soon as it has its batch, and a slow read counts as a stall.
_target_: trainkeel.safety.NoReadiness
