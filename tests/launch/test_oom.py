"""The libraries' own words for a failed allocation, and for errors that only look like one."""

import pytest

from tests.harness import PLAIN, Run
from trainkeel.cluster import is_oom_error

NCCL = (
    "NCCL error in: NCCLUtils.hpp:275, unhandled cuda error (run with NCCL_DEBUG=INFO for details),"
    " NCCL version 2.20.5\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)
SHARED = "Required: 131072, Hardware limit: 101376. Reducing block sizes or `num_stages` may help."


class OutOfMemoryError(RuntimeError):
    """As torch's."""


@pytest.mark.parametrize(
    "text",
    [
        f"{NCCL}Cuda failure 2 'out of memory'",
        f"{NCCL}Cuda failure 'out of memory'",
        f"{NCCL}Failed to CUDA calloc 536870912 bytes",
        f"{NCCL}Failed to CUDA calloc async 10485760 bytes",
        f"{NCCL}Failed to CUDA host alloc 2147483648 bytes",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "Triton Error [CUDA]: out of memory",
        "CUDA driver error: out of memory",
    ],
)
def test_a_failed_allocation(text):
    assert is_oom_error(RuntimeError(text))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(f"out of resource: shared memory, {SHARED}"),
        OutOfMemoryError(f"out of resource: triton_mm {SHARED}"),
        ValueError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 73728"),
        RuntimeError(f"{NCCL}Cuda failure 101 'invalid device ordinal'"),
        RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH"),
    ],
)
def test_no_smaller_batch_would_fix_it(error):
    outer = RuntimeError(f"No valid triton configs. {type(error).__name__}: {error}")
    outer.__cause__ = error
    assert not is_oom_error(error) and not is_oom_error(outer)


@pytest.mark.slow
def test_a_recovery_before_the_first_checkpoint_warns_only_of_memory(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, "task._target_=tests.launch.fakes.NeedsMicrobatches")
    output = run.train("train.microbatches=auto").output
    (warning,) = [line for line in output.splitlines() if "Warning" in line]
    assert "Out of memory. Continuing with 2 microbatches" in warning
    assert (run.result["status"], run.result["microbatches"]) == ("finished", 2)
