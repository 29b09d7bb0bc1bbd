# Rank 0 fetches values and calls the loggers directly.
_target_: trainkeel.safety.PlainMetricWriter
