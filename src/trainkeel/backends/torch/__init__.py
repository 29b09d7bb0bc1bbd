"""PyTorch, with torch.distributed, FSDP2 and distributed checkpoints."""

from trainkeel.backends.torch.descent import Descent, LossTask
from trainkeel.backends.torch.distributed import connect
from trainkeel.backends.torch.forward import autocast, prepare
from trainkeel.backends.torch.optimizers import Combined
from trainkeel.backends.torch.snapshot import in_mode

__all__ = ["Combined", "Descent", "LossTask", "autocast", "connect", "in_mode", "prepare"]
