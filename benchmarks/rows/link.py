"""Two ranks against plain loops: torch's on a delayed link, and JAX's on loopback."""

import itertools
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks import ROOT
from benchmarks.bench import Bench
from benchmarks.launch import launch
from benchmarks.network import Network, Unavailable
from benchmarks.results import Result
from benchmarks.rows.speed import compare
from benchmarks.trace import BenchmarkError, Trace

NODES, LINK = ("a", "b"), "2 ranks, 1 Gbit/s and 1 ms each way"
DELAY, BYTES_PER_SECOND = 0.001, 125e6  # so that the transformer's sum takes about a backward pass


@contextmanager
def _delayed_link(bench: Bench) -> Iterator[Callable[[list[str]], Trace]]:
    """Yields a function that runs a command on both nodes."""
    ports = itertools.count(29500)

    def on_both(args: list[str]) -> Trace:
        port = next(ports)
        ranks = [(network.on(node), network.rank_variables(node, NODES, port)) for node in NODES]
        return _two_ranks(bench, args, ranks)

    try:
        with Network(bench.new_folder(), NODES, DELAY, BYTES_PER_SECOND) as network:
            yield on_both
    except Unavailable as error:
        raise BenchmarkError(f"this machine can't make two nodes: {error}") from None


def measure(bench: Bench) -> Iterator[Result]:
    def ours(model: str, sharding: str) -> Trace:
        return on_both(bench.ours("torch", model, f"cluster.sharding={sharding}"))

    with _delayed_link(bench) as on_both:
        for model, sharding, peer in (
            ("transformer", "replicated", "DDP"),
            ("transformer", "fsdp", "FSDP2"),
            ("mlp", "replicated", "DDP"),
        ):
            given = model, str(bench.data(model)), str(bench.first_weights("torch", model))
            plain = partial(on_both, ["-m", "benchmarks.peers.parallel_torch", *given, peer])
            traces = bench.interleave({"ours": partial(ours, model, sharding), peer: plain})
            yield compare(bench, f"{LINK}, {model}, against plain {peer}", traces, peer, 0.95)


def with_slices(bench: Bench) -> Iterator[Result]:
    def run(backend: str, sharding: str, key: str) -> Trace:
        return on_both(bench.ours(backend, "transformer", f"cluster.sharding={sharding}", key))

    keys = {"ours": "train.slices=4", "microbatches": "train.microbatches=2"}
    with _delayed_link(bench) as on_both:
        for case in (("torch", "replicated"), ("torch", "fsdp"), ("jax", "replicated")):
            traces = bench.interleave({k: partial(run, *case, key) for k, key in keys.items()})
            title = (
                f"{LINK}, transformer, {', '.join(case)}, 4 slices against the same microbatches"
            )
            yield compare(bench, title, traces, "microbatches", 0.9)


def on_loopback(bench: Bench) -> Iterator[Result]:
    def on_both(args: list[str]) -> Trace:
        shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        return _two_ranks(bench, args, [([], shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"])

    given = "mlp", str(bench.data("mlp")), str(bench.first_weights("jax", "mlp"))
    bare = partial(on_both, ["-m", "benchmarks.peers.parallel_jax", *given])
    traces = bench.interleave({"ours": lambda: on_both(bench.ours("jax", "mlp")), "bare": bare})
    yield compare(bench, "MLP, 2 processes, jax, against bare JAX on 2", traces, "bare", 0.95)


def _two_ranks(
    bench: Bench, args: list[str], ranks: list[tuple[list[str], dict[str, str]]]
) -> Trace:
    """Each of `ranks` is what goes before its command, and its variables."""
    (here, first), (there, second) = ranks
    env = bench.env() | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command, quiet = [*there, sys.executable, *args], subprocess.DEVNULL
    with subprocess.Popen(command, cwd=ROOT, env=env | second, stdout=quiet, stderr=quiet) as other:
        try:
            return launch(args, env | first, bench.enough, within=here)
        finally:
            other.kill()
