"""Saving and restoring 1 GB of state. ballast/ has the tasks."""

import shutil
from collections.abc import Iterator

from benchmarks.ballast import SAVE_EVERY
from benchmarks.bench import Bench
from benchmarks.launch import launch
from benchmarks.results import Result
from trainkeel.config.compose import quote


def measure(backend: str, bench: Bench) -> Iterator[Result]:
    size, run = 64 * 10**6 if bench.quick else 10**9, bench.new_folder()
    module, name = f"benchmarks.ballast.on_{backend}", f"{size / 1e9:g} GB, {backend}"
    task = f"task._target_={module}.Task", f"+task.size={size}", f"+task.run={quote(str(run))}"
    cadence = "train.log_every=1", f"checkpointer.every={SAVE_EVERY}", "checkpointer.keep=1"
    args = bench.ours(backend, "mlp", *task, *cadence, "evaluator=none", run=run)
    trace = launch(args, bench.env(), lambda t: len(t.of("save")) > bench.pairs, sample_memory=True)

    first, *saves = trace.of("save")  # the first also compiles and starts threads
    blocked, copy = [s["blocked"] for s in saves], [s["copy"] for s in saves]
    yield Result(
        f"Loop blocked saving {name}, against a plain copy", "s", blocked, copy, ("≤", 1.5)
    )
    committed = [s["committed"] - s["began"] for s in saves]
    yield Result(f"Checksummed and committed in the background, {name}", "s", committed)
    resting = trace.memory_at(first["began"])
    extra = [(trace.peak_memory(s["began"], s["committed"]) - resting) / 1e6 for s in saves]
    state = [size / 1e6] * len(saves)
    yield Result(f"Extra memory saving {name}, against one copy", "MB", extra, state, ("≤", 1))

    trace = launch(["-m", module, str(run), str(size), str(bench.pairs)], bench.env())
    ours, library = ([mark["seconds"] for mark in trace.of(k)[1:]] for k in ("ours", "library"))
    yield Result(
        f"Verified restore of {name}, against the library's", "s", ours, library, ("≤", 1.5)
    )
    shutil.rmtree(run)
