"""Making past steps again, on top of the engine: for a branch, a replay, or the cause of a NaN."""
