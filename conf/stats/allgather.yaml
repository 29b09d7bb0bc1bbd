# perf/ values cover all ranks, and a straggler is named.
_target_: trainkeel.safety.StatsAllgather
