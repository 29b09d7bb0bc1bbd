"""A failure's rank, phase and cause, as all ranks and result.json report it."""

from dataclasses import dataclass

from trainkeel.base.errors import BAD_INPUT, FAILED, UsageError, causes, describe
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.oom import is_oom_error
from trainkeel.cluster.peers import CollectiveError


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
        if usage and phase == "start-up":
            return cls(rank, phase, str(usage), exit_code=BAD_INPUT)
        if out_of_memory := is_oom_error(error):
            message = f"out of memory ({message.splitlines()[0][:300]}). {_advice(phase)}"
        return cls(rank, phase, message, activity.step, FAILED, out_of_memory)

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
