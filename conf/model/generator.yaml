# Noise to images of the data's shape, for task=gan.
# tests: experiment=gan evaluator.every=3
# falls: eval/distance
_target_: starter.torch.gan.Generator
_framework_: torch
noise: 32 # its length
hidden: [128, 256] # widths
