"""A failure's rank, phase and cause, as all ranks and result.json report it."""

import re
from dataclasses import dataclass

from trainkeel.base.errors import BAD_INPUT, FAILED, UnfitStep, UsageError, causes, describe
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.peers import CollectiveError

_SIGNS = re.compile(
    r"(CUDA|HIP|XPU|MPS backend)( (driver )?error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    # NCCL and Triton allocate outside the framework's pool.
    r"|Cuda failure (2 )?'out of memory'|Failed to CUDA (calloc|malloc|host alloc)"
    r"|Triton Error \[(CUDA|HIP)\]:.* out of memory"
    # The last two are what cuDNN says when it can't get a workspace.
    r"|CUDNN_STATUS_INTERNAL_ERROR_(DEVICE|HOST)_ALLOCATION_FAILED"
    r"|cuDNN error: CUDNN_STATUS_NOT_SUPPORTED\b|Unable to find a valid cuDNN algorithm"
    # Orbax's storage uses XLA's code too, for a full disk or too many open files.
    r"|RESOURCE_EXHAUSTED(?![\s\S]*os_error_code)|Out of memory (allocating|while trying)"
)
# A kernel needs more shared memory than the GPU has, which no smaller batch fixes. torch raises
# that as an OutOfMemoryError, and XLA as RESOURCE_EXHAUSTED.
_KERNEL_LIMIT = re.compile(r"out of resource: |Shared memory size limit exceeded")


def is_oom_error(error: BaseException) -> bool:
    """Whether the error, or any that led to it, is a failed allocation."""
    return any(
        isinstance(cause, MemoryError)
        or type(cause).__name__ == "OutOfMemoryError"
        or _SIGNS.search(str(cause)) is not None
        for cause in causes(error)
        if not _KERNEL_LIMIT.search(str(cause))
    )


@dataclass(frozen=True)
class Failure:
    rank: int
    phase: str
    message: str
    step: int = 0
    exit_code: int = FAILED
    out_of_memory: bool = False
    frozen: bool = False  # the rank can't be expected to answer

    @classmethod
    def of(cls, error: BaseException, rank: int, activity: Activity) -> "Failure":
        phase, message = activity.phase, describe(error)
        if isinstance(error, CollectiveError):
            rank, phase = (*error.ranks, rank)[0], error.phase or phase
        usage = next((cause for cause in causes(error) if isinstance(cause, UsageError)), None)
        if usage and (phase == "start-up" or isinstance(usage, UnfitStep)):
            return cls(rank, phase, str(usage), exit_code=BAD_INPUT)
        if out_of_memory := is_oom_error(error):
            message = f"out of memory ({message.splitlines()[0][:300]}). {_advice(phase)}"
        return cls(rank, phase, message, activity.step, FAILED, out_of_memory)

    @property
    def needs_smaller_step(self) -> bool:
        return self.out_of_memory and self.phase in ("step", "compile")

    def __str__(self) -> str:
        if self.exit_code == BAD_INPUT:
            return f"Error: {self.message}"
        return f"Failed on rank {self.rank} in {self.phase}, at step {self.step}: {self.message}"


def _advice(phase: str) -> str:
    if phase in ("step", "compile"):
        return (
            "Raise train.microbatches or set it to auto, lower train.batch_size, or "
            "try train.precision=bf16."
        )
    if phase == "evaluation":
        return "Lower evaluator.batch_size."
    return "Use a smaller model, or more processes with cluster.sharding=fsdp."
