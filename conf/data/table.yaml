# CSV, TSV, JSONL or Parquet with a label column. Every other column is an input.
_target_: trainkeel.data.readers.table.table
_needs_: { pyarrow: files }
path: ??? # a file, or a folder of shards
label: label # the column's name, or its position: 0 is the first, and -1 the last
regress: ${oc.select:task._regress_,false} # whether the label is a number, and not a class
ignore: [] # columns to leave out, such as [id,name]
categorical: null # columns of numbers that stand for categories; those of words always do
numeric: null # columns that are real inputs, though they seem to number the rows
missing: refuse # or drop the row, or fill the gap
eval_path: null # a file to evaluate on; by default, part of each class is held out
eval_fraction: 0.2 # how much of it
folds: null # for cross-validation, how many parts the rows are dealt into
fold: 0 # the one to evaluate on
normalize: true # to the mean and standard deviation of the training rows
# These are needed only where a file can be read in two ways, and a message then says so.
header: auto # or true or false
quoting: auto # false if a quote is just a character; true if a cell's lines only look like rows
decimal: null # point or comma
ignore_case: null # whether Cat and cat are one class or category
encoding: null # such as cp1251; UTF-8, UTF-16 and Windows-1252 are recognised
workers: 0 # processes that read for each rank; they help a slow source, and change no result
