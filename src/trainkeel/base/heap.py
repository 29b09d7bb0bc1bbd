"""What glibc does with the memory that a step on a CPU frees."""

import ctypes
import sys

# A larger model that is sharded on CPUs trains with less speed, and far less memory.
THRIFTY_BYTES = 128 * 2**20


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the kernel, and the next step faults them in."""
    _tune_malloc(kept=256 * 2**20, largest=32 * 2**20)


def return_freed_memory() -> None:
    """This is slower, but FSDP's gathered blocks would fragment the heap past the model's size."""
    _tune_malloc(kept=8 * 2**20, largest=2**19)


def _tune_malloc(kept: int, largest: int) -> None:
    """The heap keeps up to `kept` free bytes at its end, and serves requests up to `largest`."""
    if sys.platform == "linux":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, kept)
        mallopt(mmap_threshold, largest)
