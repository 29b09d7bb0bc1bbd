"""Joining jax.distributed, and Peers over its key-value store."""

import os
from dataclasses import fields
from typing import Any

import jax

from trainkeel.backends.jax import private
from trainkeel.cluster.merging import subclasses
from trainkeel.cluster.peers import Peers
from trainkeel.cluster.placement import Placement, check_world
from trainkeel.config.schema import Cluster
from trainkeel.stats import Stat, Summary, Text

_registered: set[type] = set()


def connect(timeout: float = 1800.0) -> Peers:
    """Peers for the job that the caller has set up with jax.distributed.initialize, if any."""
    register_stats()
    client = private.key_value_client()
    rank, size = jax.process_index(), jax.process_count()
    check_world(rank, size, "jax.distributed.initialize")
    return Peers(rank, size, client and _Store(client), timeout)


def register_stats() -> None:
    """Lets every Stat and Summary class defined so far be returned from a jitted function."""
    for kind in {*subclasses(Stat), *subclasses(Summary)} - _registered:
        names = [field.name for field in fields(kind)]
        static = issubclass(kind, Text)
        jax.tree_util.register_dataclass(kind, [] if static else names, names if static else [])
        _registered.add(kind)


def join(placement: Placement, cluster: Cluster, tpu_pod: bool) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    limits = {
        "initialization_timeout": int(cluster.startup_timeout),
        # Later than our own watchdog, because JAX's only aborts.
        "heartbeat_timeout_seconds": int(cluster.heartbeat_timeout) + 100,
        "shutdown_timeout_seconds": 30,
    }
    if tpu_pod:
        jax.distributed.initialize(**limits)
    elif placement.size > 1:
        # torchrun's agent holds MASTER_PORT itself.
        port = placement.port + (os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
        address = f"{placement.host}:{port}"
        jax.distributed.initialize(
            address,
            placement.size,
            placement.rank,
            local_device_ids=_own_gpus(placement),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if placement.on_loopback else None,
            **limits,
        )
        if placement.on_loopback:
            private.bind_cpu_collectives(placement.host)


def _own_gpus(placement: Placement) -> list[int] | None:
    """One each for ranks that share a machine, unless the launcher has divided them already."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    divided = visible is not None and "," not in visible
    if placement.local_size == 1 or divided or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    return [placement.local_rank]


class _Store:
    def __init__(self, client: Any) -> None:
        self._client = client

    def set(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str, timeout: float = 0.0) -> bytes | None:
        try:
            if timeout:
                return self._client.blocking_key_value_get_bytes(key, max(1, int(timeout * 1000)))
            return self._client.key_value_try_get_bytes(key)
        except jax.errors.JaxRuntimeError as error:
            if str(error).startswith(("NOT_FOUND", "DEADLINE_EXCEEDED")):
                return None
            raise

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)
