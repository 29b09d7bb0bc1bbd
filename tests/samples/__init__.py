"""Sources, tasks and loggers as a user would write them, which tests name by `_target_`."""
