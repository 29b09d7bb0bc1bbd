# Your own sources: anything with __len__ and __getitem__, or a stream that can save its position.
# Arguments go beside _target_, as in +data.train.size=100.
_target_: trainkeel.data.custom.custom
train:
  _target_: ???
eval:
  _target_: ???
num_classes: null
evals: {} # further eval sets by name, as in +data.evals.shifted._target_=pkg.Cls
keep_dtypes: [] # float64 fields that reach the task as they are, and not as float32
workers: 0 # processes that read for each rank; they help a slow source, and change no result
