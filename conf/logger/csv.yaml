# metrics.csv in the run folder, with one row a step.
csv:
  _target_: trainkeel.loggers.csv.CsvLogger
