# A folder of images for each class: path/cat/1.jpg, or path/train/cat/1.jpg beside path/val/.
_target_: trainkeel.data.readers.image_folder.image_folder
_needs_: { PIL: files }
path: ???
eval_path: null # a folder to evaluate on; by default val/, or else part of each class is held out
eval_fraction: 0.2 # how much of it
folds: null # for cross-validation, how many parts the images are dealt into
fold: 0 # the one to evaluate on
size: 64 # the middle square of each image is scaled to this many pixels a side
channels: 3 # or 1 for grey
white: null # the value of white in images of over 8 bits; by default, judged by the brightest
flip: false # in training, mirror half of the images
shift: 0 # in training, move each image by up to this many pixels
workers: 0 # processes that read for each rank; they help a slow source, and change no result
