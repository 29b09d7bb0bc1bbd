# Reads only local shards, and keeps a logger that fails or stalls from harming the run.
_target_: trainkeel.safety.SafeMetricWriter
close_timeout: 30 # seconds for a logger to finish at the end
