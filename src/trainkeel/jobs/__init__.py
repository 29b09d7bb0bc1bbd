"""What a process does for each command: train, evaluate or predict."""
