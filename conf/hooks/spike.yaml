# Warns of a jump in the training loss, with the command that replays its step.
spike:
  _target_: starter.hooks.spike.Spike
  window: 32 # earlier steps that a loss is compared with
  threshold: 12 # how far above their median is a spike, in median absolute deviations
  every: 50 # steps between looks, each of which waits for the device; at most 100
