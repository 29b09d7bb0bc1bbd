# Trains model=generator against a critic, on images in 0 to 1 or in bytes. Logs train/samples.
_target_: starter.torch.gan.GAN
_framework_: torch
critic_hidden: [256, 128] # widths
