"""Your room: models, tasks and data sets. conf/ names them by `_target_`."""
