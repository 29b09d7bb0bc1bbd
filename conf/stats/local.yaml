# perf/ values are rank 0's, and each rank's own are in its log. Losses and metrics stay global.
_target_: trainkeel.safety.LocalStats
