# Images of any size and their times, to velocities, for task=flow.
# tests: experiment=flow model.channels=[4,8] hooks=none train.monitor=eval/loss
_target_: starter.${backend.framework}.flow.UNet
channels: [32, 48] # at the full size, and after each halving
