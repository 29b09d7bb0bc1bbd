"""Configuring JAX, joining jax.distributed, and Peers over its key-value store."""

import logging
import os
import pkgutil
import secrets
from contextlib import suppress
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from trainkeel.backends.jax import private
from trainkeel.backends.jax.private import topology
from trainkeel.base.errors import UsageError
from trainkeel.base.undo import after_job
from trainkeel.cluster import gloo
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.gpus import own_gpus, visible_gpus
from trainkeel.cluster.merging import subclasses
from trainkeel.cluster.peers import Peers
from trainkeel.cluster.placement import Placement, check_world
from trainkeel.config.schema import Cluster, Config
from trainkeel.data.cache import cache_dir
from trainkeel.stats import Stat, Summary, Text

log = logging.getLogger(__name__)

_registered: set[type] = set()


def connect(timeout: float = 1800.0) -> Peers:
    """Returns the Peers of the job that jax.distributed.initialize has set up, if there is one."""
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
    if cluster.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    allocate_on_demand()
    limits = {
        "initialization_timeout": int(cluster.startup_timeout),
        # Later than our own watchdog, because JAX's only aborts.
        "heartbeat_timeout_seconds": int(cluster.heartbeat_timeout) + 100,
        "shutdown_timeout_seconds": 30,
    }
    if tpu_pod:
        jax.distributed.initialize(**limits)
        _bind_gloo()
        # The slice's layout decides the ranks, whatever a launcher has said.
        os.environ.update(RANK=str(jax.process_index()), WORLD_SIZE=str(jax.process_count()))
    elif placement.size > 1:
        # torchrun's agent holds MASTER_PORT itself.
        port = placement.port + (os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
        address = f"{placement.host}:{port}"
        jax.distributed.initialize(
            address,
            placement.size,
            placement.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if placement.on_loopback else None,
            **limits,
        )
        _choose_devices(placement, cluster)
    _start_backends()


def allocate_on_demand() -> None:
    """JAX would take three quarters of each GPU at once, starving other jobs, and never more."""
    if os.environ.keys() & {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"}:
        return
    if os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false") in ("false", "False", "0"):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"  # CUDA and NCCL need the rest


def _choose_devices(placement: Placement, cluster: Cluster) -> None:
    """The store is up, but JAX hasn't opened any device yet."""
    store = _Store(private.key_value_client())
    peers = Peers(placement.rank, placement.size, store, cluster.startup_timeout, "joining")
    chosen_by_user = "JAX_LOCAL_DEVICE_IDS" in os.environ
    seen = visible_gpus() if _has_plugin("cuda") and not chosen_by_user else []
    if own := own_gpus(peers, [gpu.id for gpu in seen]):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    elif _has_plugin("rocm"):  # only NVIDIA's GPUs are divided by their ids
        if placement.local_size > 1 and not chosen_by_user:
            jax.config.update("jax_rocm_visible_devices", str(placement.local_rank))
    elif not chosen_by_user:
        gloo.schedule_as_batch()
        if not placement.on_loopback:
            gloo.check_addresses(peers)
    if placement.on_loopback:
        private.bind_cpu_collectives(placement.host)
    else:
        _bind_gloo()


def _bind_gloo() -> None:
    """JAX doesn't read GLOO_SOCKET_IFNAME itself."""
    if interface := gloo.interface():
        private.bind_cpu_collectives(interface=interface)


def _has_plugin(platform: str) -> bool:
    """Whether JAX will try this kind of GPU."""
    platforms = (jax.config.jax_platforms or platform).split(",")
    plugins = find_spec("jax_plugins")
    modules = pkgutil.iter_modules(plugins.submodule_search_locations) if plugins else ()
    return bool({platform, "gpu"} & {*platforms}) and any(platform in m.name for m in modules)


def _start_backends() -> None:
    try:
        jax.devices()
    except RuntimeError as error:
        if "Unable to initialize backend" not in str(error):
            raise
        raise UsageError(f"{error} To run on the CPU, add cluster.device=cpu.") from None


class _Store:
    def __init__(self, client: Any) -> None:
        self._client = client

    def set(self, key: str, value: bytes, confirm: bool = False) -> None:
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

    def get_all(self, folder: str, count: int) -> list[bytes | None]:
        found = dict(self._client.key_value_dir_get_bytes(folder))
        return [found.get(f"{folder}/{number}") for number in range(count)]

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)


def configure(settings: Config, compile_cache: bool | str, x64: bool) -> None:
    """XLA reads its flags when the backend starts, not at import."""
    cache = (
        "enable_compilation_cache",
        "compilation_cache_dir",
        "persistent_cache_min_compile_time_secs",
    )
    for name in ("enable_x64", "platforms", "enable_preemption_service", *cache):
        after_job(jax.config.update, f"jax_{name}", getattr(jax.config, f"jax_{name}"))
    if x64:  # and otherwise JAX_ENABLE_X64 decides
        jax.config.update("jax_enable_x64", True)
    if settings.train.deterministic:
        # That turns autotuning off, and cuBLAS is faster than Triton's untuned matmuls. The last
        # mention of a flag wins, so the user can turn Triton's on again.
        flags = f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}"
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true"
    if compile_cache is False:
        jax.config.update("jax_enable_compilation_cache", False)
    elif compile_cache is not True or not jax.config.jax_compilation_cache_dir:
        folder = cache_dir() / "jax" if compile_cache is True else Path(compile_cache).expanduser()
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def compiler_options(
    platform: str, remat: bool, sharded: bool, sliced: bool = False
) -> dict[str, Any]:
    """Returns options for jit. XLA's defaults would undo what remat, slices and FSDP are for."""
    combine = "xla_gpu_reduce_scatter_combine_threshold_bytes"
    if platform == "gpu" and sharded and combine not in os.environ.get("XLA_FLAGS", ""):
        return {combine: 2**20}  # or the gradients wait, whole, for the end of the backward pass
    if platform == "cpu" and sliced:
        # Slices need their barriers too. And only on several devices would XLA merge common
        # subexpressions before it simplifies, after which it rewrites a division in another way.
        return {"xla_disable_hlo_passes": "cse_barrier_expander,cse"}
    if platform != "cpu" or not (remat or sharded):
        return {}
    # This pass drops the barriers that hold a recomputation back until it is needed.
    options = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    if sharded:  # or all weights are gathered at the start, and all gradients summed at the end
        options["xla_disable_hlo_passes"] += ",cpu-all-reduce-combiner"
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return options


def drop_cache_unless_shared(peers: Peers) -> None:
    """Call it before anything is compiled.

    Only process 0 writes the cache. If another can't read it, then on a resume that one compiles
    alone, and waits for ever for the others' share of XLA's autotuning.
    """
    if peers.size == 1:
        return
    folder = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    if not all_see_one_folder(peers, folder or None):
        reason = (
            f"not every rank sees rank 0's {folder}. To cache it, set backend.compile_cache to a "
            "folder that all nodes share"
        )
    # CPU ranks always have keys of their own, but they autotune nothing.
    elif jax.default_backend() != "cpu" and len(peers.tally("topology", topology(), most=2)) > 1:
        reason = "JAX would look it up under another key on each rank"
    else:
        return
    jax.config.update("jax_enable_compilation_cache", False)
    if folder and peers.rank == 0:
        log.info(f"Compiled code isn't cached, since {reason}.")


def all_see_one_folder(peers: Peers, folder: str | None) -> bool:
    def leave_mark() -> str | None:
        if folder is None or "://" in folder:  # a bucket is known by its name
            return folder
        mark = Path(folder, f".seen-{secrets.token_hex(8)}")
        with suppress(OSError):  # and then no rank finds it
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        return mark.name

    name = rank_zero_call(peers, "marking the compilation cache", leave_mark)
    mark = Path(folder, name) if folder and name and "://" not in name else None
    seen = os.path.exists(mark) if mark else folder == name
    shared = peers.fold("finding the compilation cache", seen, lambda a, b: a and b)
    if mark and seen and peers.rank == 0:
        mark.unlink()
    return shared
