# A CSV, TSV or Parquet file with a label column. Every other column is a numeric input.
_target_: trainkeel.data.readers.table.table
_needs_: { pyarrow: files }
path: ???
label: label # the column's name
ignore: [] # columns to leave out, such as [id,name]
eval_path: null # a file to evaluate on; by default, part of each class is held out
eval_fraction: 0.2 # how much of it
normalize: true # to the mean and standard deviation of the training rows
# These are needed only where a file can be read in two ways, and a message then says so.
decimal: null # point or comma
ignore_case: null # whether Cat and cat are one class
encoding: null # such as cp1251; UTF-8, UTF-16 and Windows-1252 are recognised
workers: 0 # processes that read for each rank; they help a slow source, and change no result
