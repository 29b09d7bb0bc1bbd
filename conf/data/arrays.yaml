# NumPy arrays named train_inputs, train_labels, eval_inputs and eval_labels. Any other pair,
# <name>_inputs and <name>_labels, is a further eval set. Keras's x_train and so on work too.
_target_: trainkeel.data.readers.arrays.arrays
path: ??? # an .npz file, or a folder of .npy files, which are memory-mapped
num_classes: null # by default, from the training labels
regress: ${oc.select:task._regress_,false} # whether the labels are numbers, and not classes
refuse_nan: true # false only warns of NaN and infinity, for a task that expects them
keep_dtypes: [] # float64 fields that reach the task as they are, and not as float32
workers: 0 # processes that read for each rank; they help a slow source, and change no result
