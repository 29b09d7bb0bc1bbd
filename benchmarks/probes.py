"""What the harness plugs into train.py, through its config."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.marks import mark
from benchmarks.workloads import load
from trainkeel.cluster import Peers
from trainkeel.data import ArraySource
from trainkeel.loggers import Logger, RunInfo
from trainkeel.safety import StatsAllgather

CALLS = 200


class Marker(Logger):
    def start(self, run: RunInfo) -> None:
        mark("start", step=run.step)

    def write(self, step: int, values: dict[str, Any]) -> None:
        memory = values.get("perf/peak_device_memory")
        for kind in ("train", "eval"):
            if f"{kind}/loss" in values:
                mark(kind, step=step, loss=values[f"{kind}/loss"], memory=memory)


class WitnessClock:
    """A hook that adds up the time in the witness and in saving attributes, less the real work."""

    def on_start(self, run: Any) -> None:
        trainer, witness = run._trainer, run._trainer.witness
        seconds, make_step, scores = [0.0], trainer.make_step, witness.scores

        def timed(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                began = time.perf_counter()
                result = function(*args)
                seconds[0] += sign * (time.perf_counter() - began)
                return result

            return call

        def witnessed(item: Any, step: Callable[..., Any] = timed(witness.step)) -> None:  # noqa: B008
            trainer.make_step = timed(make_step, -1)
            step(item)
            del trainer.make_step
            mark("witness", step=run.step, seconds=seconds[0])

        witness.step, trainer.attributes.pack = witnessed, timed(trainer.attributes.pack)
        witness.scores = timed(lambda name, evaluate: scores(name, timed(evaluate, -1)))


def tokens(folder: str) -> ArraySource:
    inputs, targets, _ = load(folder)
    return ArraySource({"inputs": inputs, "targets": targets})


def time_store(peers: Peers, repeats: int) -> StatsAllgather:
    """As the `stats` target, this is handed the job's real store before the first step."""
    store, value = peers.store, bytes(200)  # about the size of a readiness record
    calls = {
        "set": lambda n: store.set(f"benchmark/{n}", value),
        "get": lambda n: store.get(f"benchmark/{n}", 1.0),
        "delete": lambda n: store.delete(f"benchmark/{n}"),
    }
    for _ in range(repeats):
        # Rank 0 hosts the store, so rank 1's calls are the ones that cross between processes.
        mine = {name: _seconds(call) for name, call in calls.items() if peers.rank == 1}
        seconds = peers.exchange("timings", mine)[1]
        seconds["exchange"] = _seconds(lambda _: peers.barrier("benchmark"))
        if peers.rank == 0:
            mark("store", **seconds)
    return StatsAllgather(peers)


def _seconds(call: Callable[[int], Any]) -> float:
    taken = []
    for number in range(CALLS):
        began = time.perf_counter()
        call(number)
        taken.append(time.perf_counter() - began)
    return statistics.median(taken)
