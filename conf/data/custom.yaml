# Your own sources: anything with __len__ and __getitem__. Arguments go beside _target_, as in
# +data.train.size=100.
_target_: trainkeel.data.custom.custom
train:
  _target_: ???
eval:
  _target_: ???
num_classes: null
evals: {} # further eval sets by name, as in +data.evals.shifted._target_=pkg.Cls
