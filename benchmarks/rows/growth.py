"""Ten times the steps, eval examples and memory-mapped data at once, and resuming afterwards."""

import signal
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.launch import launch
from benchmarks.results import Result
from benchmarks.trace import BenchmarkError


class Figures(NamedTuple):
    megabytes: float
    cold_start: float
    resume: float
    compiled_again: int


def measure(backend: str, bench: Bench) -> Iterator[Result]:
    runs = bench.interleave({str(n): partial(_run, backend, bench, n) for n in (10, 1)})
    large, small = (Figures(*map(list, zip(*runs[n], strict=True))) for n in ("10", "1"))
    name = f"Ten times the steps, eval examples and data, {backend}"
    yield Result(f"{name}: private memory", "MB", large.megabytes, small.megabytes, ("≤", 1.1))
    yield Result(f"{name}: time to resume", "s", large.resume, small.resume, ("≤", 1.1))
    name = f"Resume to first step, {backend}, against a cold start"
    yield Result(name, "s", small.resume, small.cold_start)
    if backend == "jax":
        again = [max(large.compiled_again + small.compiled_again)]
        yield Result("Programs compiled again on a resume, jax", "", again, target=("≤", 0))


def _run(backend: str, bench: Bench, times: int) -> Figures:
    steps, train, held_out = (100, 2_000, 1_000) if bench.quick else (200, 60_000, 10_000)
    steps, data = steps * times, bench.images(train * times, held_out * times)
    args, env = bench.ours(backend, "mlp", f"evaluator.every={steps}", data=data), bench.env()
    cache = Path(env["TRAINKEEL_CACHE"]) / "jax"

    first = launch(args, env, lambda t: bool(t.of("eval")), signal.SIGTERM, sample_memory=True)
    compiled = set(cache.glob("*"))
    if backend == "jax" and not compiled:
        raise BenchmarkError(f"the run left no compiled code in {cache}")
    second = launch(args, env, lambda t: bool(t.of("train")))
    if second.of("start")[0]["step"] < steps:
        raise BenchmarkError("the second launch didn't resume the first")

    a, b, *_ = first.of("train")
    rate = (b["step"] - a["step"]) / (b["time"] - a["time"])
    starts = first.seconds_to_first_step(rate), second.seconds_to_first_step(rate)
    return Figures(first.peak_memory() / 1e6, *starts, len(set(cache.glob("*")) - compiled))
