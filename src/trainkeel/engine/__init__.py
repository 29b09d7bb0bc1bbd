"""Training and evaluating, for any backend: the loop, its moves, hooks and resuming."""
