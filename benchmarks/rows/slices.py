"""train.slices against the same microbatches, and the cost of train.verify_every."""

from collections import defaultdict
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.launch import take_turns
from benchmarks.results import Result
from benchmarks.rows.speed import compare

THREADS_WITH_SLICES = {"OMP_NUM_THREADS": "1", "PJRT_NPROC": "4"}


def measure(backend: str, bench: Bench) -> Iterator[Result]:
    contenders: dict[str, tuple[str, dict[str, str]]] = {
        "slices": ("train.slices=4", {}),
        "microbatches": ("train.microbatches=4", {}),
        "same threads": ("train.microbatches=4", THREADS_WITH_SLICES),
        "verified": ("train.verify_every=4", {}),
        "plain": ("train.verify_every=null", {}),
    }
    pairs = [
        ("4 slices against 4 microbatches", "slices", "microbatches", 0.9),
        ("the same, with the threads that slices have", "slices", "same threads", 0.9),
        ("every 4th step verified, against none", "verified", "plain", None),
    ]
    traces = defaultdict(list)
    for pair in range(bench.pairs):
        names = list(reversed(contenders) if pair % 2 else contenders)
        jobs = [
            (bench.ours(backend, "transformer", key), bench.env(warm=True) | variables)
            for key, variables in map(contenders.__getitem__, names)
        ]
        for name, trace in zip(names, take_turns(jobs, bench.enough), strict=True):
            traces[name].append(trace)
    for what, ours, peer, least in pairs:
        title = f"Transformer, {backend}, {what}"
        yield compare(bench, title, {"ours": traces[ours], peer: traces[peer]}, peer, least)
