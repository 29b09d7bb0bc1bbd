"""The rows for one GPU. Without one, GPT-2 is tiny, which shows only that its rows work."""

from collections.abc import Iterator

from benchmarks.bench import Bench, Traces
from benchmarks.results import Result
from benchmarks.rows.large_state import time_lost
from benchmarks.rows.speed import compare, race


def gpt2(backend: str, bench: Bench) -> Iterator[Result]:
    model = "gpt2" if bench.gpus else "gpt2-tiny"
    title = f"{_named(model)}, {backend}"
    traces = race(bench, backend, model, {"tuned": [f"gpt2_{backend}"]}, True)
    speed = compare(bench, f"{title}, against a tuned loop", traces, "tuned", 1.0)
    yield speed
    if bench.gpus:
        memory = _gigabytes(traces, "ours"), _gigabytes(traces, "tuned")
        yield Result(f"{title}: peak device memory", "GB", *memory, ("≤", 1.15))
    if backend == "torch":
        bench.torch_peer_rates = speed.peer
    elif bench.torch_peer_rates:
        measure = f"{title}, against torch's tuned loop"
        yield Result(measure, speed.unit, speed.ours, bench.torch_peer_rates, ("≥", 0.9))


def exact(backend: str, bench: Bench) -> Iterator[Result]:
    model = "gpt2" if bench.gpus else "gpt2-tiny"
    traces = race(bench, backend, model, {}, True, {"exact": ["train.deterministic=true"]})
    pair = {"ours": traces["exact"], "usual": traces["ours"]}
    measure = f"{_named(model)}, {backend}, deterministic against not"
    yield compare(bench, measure, pair, "usual", 0.9)


def held(backend: str, bench: Bench) -> Iterator[Result]:
    overrides, peer, against = ["train.data_on_device=true"], "scan_jax", "a scan"
    if backend == "torch":
        peer, against = "graph_torch", "a CUDA graph" if bench.gpus else "an eager loop"
        overrides += ["backend.cuda_graph=true"] if bench.gpus else []
    traces = race(bench, backend, "mlp-held", {"tuned": [peer]}, True, overrides=overrides)
    measure = f"MLP with its data on the device, {backend}, against {against}"
    yield compare(bench, measure, traces, "tuned", 0.8)


def save(backend: str, bench: Bench) -> Iterator[Result]:
    if not bench.gpus:
        return time_lost(backend, bench)
    return time_lost(backend, bench, "checkpointer.store.pinned_host_transfer=true", size=5.3e9)


def _named(model: str) -> str:
    return "GPT-2 small" if model == "gpt2" else "A tiny GPT-2"


def _gigabytes(traces: Traces, name: str) -> list[float]:
    return [trace.of("train")[-1]["memory"] / 1e9 for trace in traces[name]]
