"""From the command line to a checked config, and from its `_target_` nodes to objects."""
