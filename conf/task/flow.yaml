# Flow matching on images in 0 to 1 or in bytes, for a model of the images and their times.
_target_: starter.${backend.framework}.flow.Flow
samples: 16 # images that an evaluation draws and logs, as eval/samples
sample_steps: 16 # Euler steps from noise to an image
