# scikit-learn's handwritten digits: 1,437 to train on and 360 held out. Needs no network.
_target_: starter.data.digits.digits
path: null # another copy of digits.csv.gz
workers: 0 # processes that read for each rank; they help a slow source, and change no result
