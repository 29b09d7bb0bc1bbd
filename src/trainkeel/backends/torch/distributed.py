"""Configuring torch, joining torch.distributed, its device mesh, and Peers over its store."""

import functools
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from trainkeel.base.undo import after_job
from trainkeel.cluster import gloo
from trainkeel.cluster.gpus import own_gpus, visible_gpus
from trainkeel.cluster.peers import CollectiveError, Peers
from trainkeel.cluster.placement import AXES, Placement, check_world, find_placement, mesh_shape
from trainkeel.config.schema import Cluster, Config

PART_BYTES = 4 * 2**20  # TCPStore refuses values over 8 MB
# The watchdog ends a job that is stuck, and says why. torch's own limit would only get in first.
COLLECTIVE_TIMEOUT = timedelta(days=1)

_cpu_only = False  # cluster.device=cpu


def connect(group: dist.ProcessGroup | None = None, timeout: float = 1800.0) -> Peers:
    """Peers for the job that the caller has set up with init_process_group, or for `group`."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    check_world(rank, size, "torch.distributed.init_process_group")
    store = _Store(dist.group.WORLD.get_group_store()) if size > 1 else None
    peers = _TorchPeers(rank, size, store, timeout)
    return peers if group is None else peers.subgroup(group)


def device() -> torch.device:
    """This rank's accelerator, or the CPU."""
    accelerator = None if _cpu_only else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def join(placement: Placement, cluster: Cluster) -> None:
    global _cpu_only
    _cpu_only = cluster.device == "cpu"
    if placement.size == 1:
        return
    store = _open_store(placement, timedelta(seconds=cluster.startup_timeout))
    peers = Peers(placement.rank, placement.size, _Store(store), cluster.startup_timeout, "joining")
    own = own_gpus(peers, _usable_gpus(), most=1)
    if not placement.on_loopback:
        gloo.check_addresses(peers)
    if on_cuda := device().type == "cuda":
        # Only NVIDIA's GPUs are divided by their ids.
        torch.cuda.set_device(own[0] if own else placement.local_rank % torch.cuda.device_count())
    else:
        gloo.schedule_as_batch()
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_cuda else "gloo",
        store=store,
        rank=placement.rank,
        world_size=placement.size,
        timeout=COLLECTIVE_TIMEOUT,
        device_id=device() if on_cuda else None,  # or NCCL guesses it from the rank
    )


def _usable_gpus() -> list[str]:
    if device().type == "mps":
        return ["mps"]  # a Mac has one
    return [gpu.id for gpu in visible_gpus()] if device().type == "cuda" else []


def _open_store(placement: Placement, timeout: timedelta) -> dist.Store:
    address = placement.host, placement.port
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(*address, timeout=timeout)
        return dist.PrefixStore(_fresh_prefix(store, placement), store)
    listener = None
    if placement.rank == 0 and placement.on_loopback:
        listener = socket.create_server(address, backlog=4096).detach()
    return dist.TCPStore(
        *address, placement.size, placement.rank == 0, timeout, master_listen_fd=listener
    )


def _fresh_prefix(store: dist.Store, placement: Placement) -> str:
    """torchrun's store keeps the keys of earlier attempts, so rank 0 hands out a new prefix."""
    token = secrets.token_hex(8)
    if placement.rank > 0:
        store.set(f"trainkeel/hello/{placement.rank}", token)
        prefix = store.get(f"trainkeel/welcome/{token}").decode()
        store.set(f"{prefix}/joined/{placement.rank}", "1")
        return prefix
    for rank in range(1, placement.size):
        while not store.check([f"{token}/joined/{rank}"]):
            store.set(f"trainkeel/welcome/{store.get(f'trainkeel/hello/{rank}').decode()}", token)
            time.sleep(0.001)
    return token


class _TorchPeers(Peers):
    def subgroup(self, ranks: Iterable[int] | dist.ProcessGroup) -> Self:
        if isinstance(ranks, int):  # what new_group gives to ranks outside the group
            raise CollectiveError(f"rank {self.members[self.rank]} is not in this process group")
        if isinstance(ranks, dist.ProcessGroup):
            ranks = [self.members.index(rank) for rank in dist.get_process_group_ranks(ranks)]
        return super().subgroup(ranks)


class _Store:
    def __init__(self, store: dist.Store) -> None:
        self._shared, self._local = store, threading.local()
        self._parts: dict[str, int] = {}  # of each long value that was read

    @property
    def _store(self) -> Any:
        """A connection serves one call at a time, so each thread has its own."""
        if not hasattr(self._local, "store"):
            self._local.store = self._shared.clone()
        return self._local.store

    def set(self, key: str, value: bytes, confirm: bool = False) -> None:
        starts = range(PART_BYTES, len(value), PART_BYTES)
        for part, start in enumerate(starts):
            self._store.set(f"{key}#{part}", value[start : start + PART_BYTES])
        self._store.set(key, len(starts).to_bytes(4) + value[:PART_BYTES])
        if confirm:  # a set has no reply
            self._store.check([key])

    def get(self, key: str, timeout: float = 0.0) -> bytes | None:
        if timeout:
            try:
                self._store.wait([key], timedelta(seconds=timeout))
            except dist.DistStoreError:
                return None
        elif not self._store.check([key]):
            return None
        head = self._store.get(key)
        if parts := int.from_bytes(head[:4]):
            self._parts[key] = parts
        return b"".join([head[4:], *(self._store.get(f"{key}#{part}") for part in range(parts))])

    def get_all(self, folder: str, count: int) -> list[bytes | None]:
        keys = [f"{folder}/{number}" for number in range(count)]
        if not self._store.check(keys):  # multi_get would wait for them
            return [self.get(key) for key in keys]
        return [value[4:] for value in self._store.multi_get(keys)]

    def delete(self, key: str) -> None:
        for name in [key, *(f"{key}#{part}" for part in range(self._parts.pop(key, 0)))]:
            self._store.delete_key(name)


def mesh_for(sharding: str, shard_size: int | None) -> Any:
    """Returns None if each rank has the whole model. A single copy has no replica axis."""
    size = world_size()
    on_one_machine = min(size, find_placement().local_size) if sharding == "hybrid" else size
    copies, shards = mesh_shape(sharding, shard_size, size, on_one_machine)
    return _mesh(copies, shards) if shards > 1 else None


@functools.cache
def _mesh(copies: int, shards: int) -> Any:
    """Makes its own groups, since those of init_device_mesh would time out after minutes."""
    from torch.distributed.device_mesh import DeviceMesh

    if copies == 1:
        world: Any = dist.group.WORLD
        return DeviceMesh.from_group(world, device().type, mesh_dim_names=AXES[1:])
    ranks = torch.arange(copies * shards, device="cpu").view(copies, shards)
    groups = [
        dist.new_subgroups_by_enumeration(rows.tolist(), COLLECTIVE_TIMEOUT)[0]
        for rows in (ranks.T, ranks)
    ]
    return DeviceMesh.from_group(groups, device().type, ranks, mesh_dim_names=AXES)


def configure(settings: Config, tf32: bool) -> None:
    _undo_settings_after_job()
    # A caller's autocast would keep using its copy of the first weights.
    for kind in ("cpu", "cuda"):
        after_job(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
        torch.set_autocast_enabled(kind, False)
    # Adam's averages decay into denormals, which a CPU computes many times slower.
    torch.set_flush_denormal(True)
    # These set `fp32_precision` too. Once that alone is set, reading them raises an error.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = not settings.train.deterministic
    # cuDNN's attention builds a plan for each new length, in about a second, and is no faster.
    after_job(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    if settings.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        # That costs a kernel for each new tensor, and helps only code that reads `torch.empty`.
        torch.utils.deterministic.fill_uninitialized_memory = False
    if settings.train.check_nans:
        torch.autograd.set_detect_anomaly(True)


def _undo_settings_after_job() -> None:
    after_job(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
    after_job(torch.autograd.set_detect_anomaly, torch.is_anomaly_enabled())
    if not torch.are_deterministic_algorithms_enabled():
        after_job(torch.use_deterministic_algorithms, False)
    for owner, name in (
        (torch.backends.cuda.matmul, "allow_tf32"),
        (torch.backends.cudnn, "allow_tf32"),
        (torch.backends.cudnn, "benchmark"),
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    ):
        with suppress(RuntimeError):  # as where the caller has set `fp32_precision`
            after_job(setattr, owner, name, getattr(owner, name))
