"""Recognising that memory ran out, whichever allocator says so."""

import re

from trainkeel.base.errors import causes

_SIGNS = re.compile(
    r"(CUDA|HIP|XPU|MPS backend)( error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    # What cuDNN says when it can't get a workspace.
    r"|cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"
    # Orbax's storage uses XLA's code too, for a full disk or too many open files.
    r"|RESOURCE_EXHAUSTED(?![\s\S]*os_error_code)|Out of memory (allocating|while trying)"
)


def is_oom_error(error: BaseException) -> bool:
    """Whether the error, or any that led to it, is a failed allocation."""
    return any(
        isinstance(cause, MemoryError)
        or type(cause).__name__ == "OutOfMemoryError"
        or _SIGNS.search(str(cause)) is not None
        for cause in causes(error)
    )
