"""Which GPUs a process can see, and which of them each rank takes."""

import glob
import logging
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from trainkeel.base.errors import UsageError
from trainkeel.cluster.peers import Peers, name_ranks

log = logging.getLogger(__name__)

DEVICE_FILES = "/dev/nvidia[0-9]*"


class Gpu(NamedTuple):
    id: str  # the same for every process that sees it, and different on every machine
    name: str


def visible_gpus() -> list[Gpu]:
    """Returns the NVIDIA GPUs that this process may use, in CUDA's order, without starting CUDA."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen == "":
        return []
    present = _present_gpus()
    if chosen is None:
        return present
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        if entry.isdecimal():
            matches = present[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-") and present:  # a slice of a GPU
            matches = [Gpu(entry, present[0].name)]
        else:  # a UUID, or its start
            matches = [gpu for gpu in present if entry and gpu.id.startswith(entry)]
        if not matches:  # CUDA stops reading here too
            break
        visible.append(matches[0])
    return visible


def driver_cuda_version() -> float | None:
    """Returns the newest CUDA that the driver supports, or None if the driver doesn't answer."""
    match = re.search(r"CUDA (?:UMD )?Version: *(\d+\.\d)", _nvidia_smi())
    return float(match[1]) if match else None


def own_gpus(peers: Peers, seen: Sequence[str], most: int | None = None) -> list[int]:
    """Returns this rank's GPUs, as indices into the ids that it has `seen`.

    A launcher's variables can't tell this: with cgroups, two ranks that both have
    CUDA_VISIBLE_DEVICES=0 may or may not mean one GPU. So the ranks compare what they see.
    """
    everyone = peers.collect("dividing the GPUs", list(seen))
    shares: Sequence[list[int] | str] = []
    if peers.rank == 0:
        try:
            shares = divide(everyone, most)
        except UsageError as error:
            shares = [str(error)] * peers.size
    if isinstance(share := peers.scatter("dividing the GPUs", shares), str):
        raise UsageError(share)
    return share


def divide(seen: list[list[str]], most: int | None = None) -> list[list[int]]:
    """Gives every rank the same number of GPUs, as many as it can up to `most`, and none twice."""
    blind = [rank for rank, ids in enumerate(seen) if not ids]
    if len(blind) == len(seen):
        return [[] for _ in seen]
    if blind:
        raise UsageError(
            f"There is no usable GPU for {name_ranks(blind)}, though the other ranks have one. "
            "Give every rank a GPU, or add cluster.device=cpu."
        )
    count, fewest = len({gpu for ids in seen for gpu in ids}), min(map(len, seen))
    for each in range(min(fewest, most or fewest), 0, -1):
        if shares := _deal(seen, each):
            if each * len(seen) < count:
                log.warning(
                    f"The {len(seen)} processes use {each * len(seen)} of the {count} GPUs that "
                    "they can see. To use all, start one process for each GPU."
                )
            return shares
    found = f"they have {count}" if count < len(seen) else "some see only the same ones"
    raise UsageError(
        f"{len(seen)} processes need a GPU each, and {found}. "
        "Start one process for each GPU, or add cluster.device=cpu."
    )


def _deal(seen: list[list[str]], each: int) -> list[list[int]] | None:
    """Ranks with the least choice go first."""
    shares: list[list[int]] = [[] for _ in seen]
    taken: set[str] = set()
    for rank in sorted(range(len(seen)), key=lambda rank: len(seen[rank])):
        shares[rank] = [index for index, gpu in enumerate(seen[rank]) if gpu not in taken][:each]
        if len(shares[rank]) < each:
            return None
        taken.update(seen[rank][index] for index in shares[rank])
    return shares


def _present_gpus() -> list[Gpu]:
    """Returns the GPUs of the machine, the container or the job's cgroup."""
    if listed := re.findall(r"(?m)^GPU \d+: (.+) \(UUID: (\S+)\)", _nvidia_smi("-L")):
        return [Gpu(uuid, name) for name, uuid in listed]
    files = sorted(path for path in glob.glob(DEVICE_FILES) if os.access(path, os.R_OK))
    return [Gpu(f"{platform.node()}:{path}", "NVIDIA GPU") for path in files]


def _nvidia_smi(*args: str) -> str:
    try:
        command = ["nvidia-smi", *args]
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
