"""PyTorch, with torch.distributed, FSDP2 and distributed checkpoints."""

from trainkeel.backends.torch.descent import Descent, LossTask, autocast, prepare
from trainkeel.backends.torch.distributed import connect

__all__ = ["Descent", "LossTask", "autocast", "connect", "prepare"]
