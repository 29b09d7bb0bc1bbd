"""Which rank this process is, as torchrun, srun, mpirun or the local launcher tells it."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from trainkeel.base.errors import UsageError
from trainkeel.cluster.peers import CollectiveError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: str = LOOPBACK  # where rank 0 listens
    port: int = 0

    @property
    def on_loopback(self) -> bool:
        return self.host == "localhost" or self.host.startswith("127.")

    @property
    def next_local_rank(self) -> int:
        """The next rank on this machine, in a ring, if each machine has a block of ranks."""
        return self.rank - self.local_rank + (self.local_rank + 1) % self.local_size

    def environment(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "MASTER_ADDR": self.host,
            "MASTER_PORT": str(self.port),
        }


def find_placement(env: Mapping[str, str] = os.environ) -> Placement:
    # Launchers nest (srun starts torchrun), so the innermost one is tried first.
    if "RANK" in env and "WORLD_SIZE" in env:
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    elif "OMPI_COMM_WORLD_SIZE" in env:
        prefix = "OMPI_COMM_WORLD_"
        names = f"{prefix}RANK", f"{prefix}SIZE", f"{prefix}LOCAL_RANK", f"{prefix}LOCAL_SIZE"
    elif "PMI_SIZE" in env and "MPI_LOCALNRANKS" in env:
        names = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
    # Not SLURM_NTASKS, which a batch script or salloc's shell has without srun.
    elif "SLURM_STEP_NUM_TASKS" in env and not ("SLURM_PTY_PORT" in env and _typed_at_a_prompt()):
        env = {**env, "SLURM_STEP_TASKS_PER_NODE": _slurm_tasks_here(env)}
        names = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
    else:
        return Placement()
    rank, size, local_rank, local_size = (
        _number(env, name, default) for name, default in zip(names, (0, 1, 0, 1), strict=True)
    )
    if not 0 <= rank < size:
        raise UsageError(f"{names[0]}={rank} is outside {names[1]}={size}.")
    if size == 1:
        return Placement()
    host = env.get("MASTER_ADDR") or (LOOPBACK if local_size == size else _first_slurm_host(env))
    job = [env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")]
    port = _number(env, "MASTER_PORT", 20000 + zlib.crc32(repr(job).encode()) % 10000)
    return Placement(rank, size, local_rank, local_size, host, port)


def _number(env: Mapping[str, str], name: str, default: int) -> int:
    if not (text := env.get(name, str(default))).isdecimal():
        raise UsageError(f"{name} must be a whole number, not {text!r}.")
    return int(text)


def _typed_at_a_prompt() -> bool:
    """The shell of `srun --pty` has a task's variables, but no other task runs its commands.

    Only a shell with job control puts a command in a process group of its own, on its terminal.
    """
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)


def _slurm_tasks_here(env: Mapping[str, str]) -> str:
    """Slurm writes "4(x2),3" for two nodes with four tasks, and then one with three."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [count for count, nodes in runs for _ in range(int(nodes or 1))]
    node = _number(env, "SLURM_NODEID", 0)
    return counts[node] if node < len(counts) else "1"


def _first_slurm_host(env: Mapping[str, str]) -> str:
    if not (nodes := env.get("SLURM_STEP_NODELIST")):
        raise UsageError("Set MASTER_ADDR to the address of rank 0's machine, for every rank.")
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]  # gpu[07-09,12] is gpu07


def check_world(rank: int, size: int, initialiser: str) -> None:
    """Refuses a process group that isn't the one which the launcher describes."""
    told = int(os.environ.get("RANK", rank)), int(os.environ.get("WORLD_SIZE", size))
    if size == 1:  # a rank that forgot to join mustn't pass every check on its own
        told = max(told, (find_placement().rank, find_placement().size), key=lambda t: t[1])
    if told != (rank, size):
        raise CollectiveError(
            f"the environment says rank {told[0]} of {told[1]}, but the process group says "
            f"rank {rank} of {size}. Call {initialiser} before connect(), with the same numbers."
        )


AXES = ("replica", "shard")  # neighbouring devices share a copy, since their link is the fastest


def mesh_shape(
    sharding: str, shard_size: int | None, devices: int, on_one_machine: int
) -> tuple[int, int]:
    """Returns the number of copies of the state, and the number of devices that share each."""
    if sharding != "hybrid":
        if shard_size is not None:
            raise UsageError(
                f"cluster.shard_size has no effect with cluster.sharding={sharding}. "
                "Set cluster.sharding=hybrid, or cluster.shard_size=null."
            )
        return (1, devices) if sharding == "fsdp" else (devices, 1)
    size = shard_size or on_one_machine
    if devices % size:
        given = f"={size}" if shard_size else f" is by default one machine's {size} devices, which"
        fitting = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise UsageError(
            f"cluster.shard_size{given} doesn't divide the job's devices, {devices} in all. "
            f"Set it to one of: {fitting}."
        )
    return devices // size, size
