"""The first step at which two runs differ. The curves give a stretch, and replays narrow it."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from trainkeel.base import trace
from trainkeel.base.errors import FINISHED, UsageError
from trainkeel.base.files import checksum
from trainkeel.launch.launcher import LAUNCH
from trainkeel.launch.replays import replay_job
from trainkeel.run import compare
from trainkeel.run.compare import Difference, Trace
from trainkeel.run.folder import read_result, read_setup

MOST_ARRAYS_NAMED = 6


def find_parting(a: Path, b: Path, ends: tuple[int, int]) -> str | None:
    """None if the runs are the same."""
    theirs = compare.read_curves(b)
    mine = compare.shared(compare.read_curves(a), theirs)
    logged = compare.first_in_curves(mine, theirs)
    if not logged and ends[0] == ends[1] and _same_final_weights(a, b):
        return None
    until = logged.step if logged else min(ends)
    agreed = max((step for step in mine if step < until), default=0)
    try:
        found = (until and _replayed(a, b, agreed, until)) or logged
    except UsageError as reason:
        if not logged and ends[0] == ends[1] and not any(map(_final_weights, (a, b))):
            return f"The curves are the same, but the weights couldn't be compared. {reason}"
        step = until if logged or ends[0] == ends[1] else until + 1
        what = logged.what if logged else "their last weights differ"
        return (
            f"The records first differ at step {step}: {what}.\nThey agree at step {agreed}, and "
            f"that stretch couldn't be narrowed. {reason}"
        )
    if not found and ends[0] != ends[1]:
        found = Difference(until + 1, f"A has got to step {ends[0]}, and B to step {ends[1]}")
    if not found and all(map(_final_weights, (a, b))):
        found = Difference(until, "model.safetensors differs, though the replays agree")
    return f"The runs first differ at step {found.step}: {found.what}." if found else None


def _replayed(a: Path, b: Path, since: int, until: int) -> Difference | None:
    """Weights can differ before the curves show it, so this goes back until they agree."""
    _check_comparable(a, b)
    while True:
        mine, theirs = _trace(a, since, until), _trace(b, since, until)
        found = compare.first_in_batches(mine, theirs), _first_in_arrays(mine, theirs)
        first = min(filter(None, found), key=lambda difference: difference.step, default=None)
        if not first or first.step == 0 or first.step > max(min(mine), min(theirs)):
            return first
        since, until = first.step - 1, first.step


def _first_in_arrays(mine: Trace, theirs: Trace) -> Difference | None:
    """Settings that a state holds, such as a rate, count once they have changed an array."""
    for step in mine.keys() & theirs.keys():
        for one, other in zip(mine[step], theirs[step], strict=False):
            names = [name for name in one["state"] | other["state"] if name.startswith("model.")]
            names += [name for name in one["arrays"] if name in other["arrays"]]
            for line in (one, other):
                line["state"] = {name: line["state"].get(name) for name in names}
    return compare.first_in_states(mine, theirs, MOST_ARRAYS_NAMED)


def _trace(run: Path, since: int, until: int) -> Trace:
    print(f"Replaying {run} up to step {until}.", flush=True)
    with tempfile.TemporaryDirectory(prefix="trainkeel-diff-") as name:
        folder = Path(name)
        job = replay_job(run, folder / "run", since, until, output=str(folder / "found.json"))
        env = os.environ | job.environment() | {trace.VARIABLE: name}
        done = subprocess.run(LAUNCH, env=env, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL)
        if done.returncode != FINISHED:
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise UsageError(f"{run} can't be replayed: {last_words.removeprefix('Error: ')}")
        if departure := json.loads((folder / "found.json").read_bytes())["departure"]:
            raise UsageError(f"A replay doesn't reproduce {run}: {departure}")
        return compare.read_trace(folder)


def _check_comparable(a: Path, b: Path) -> None:
    def layout(run: Path) -> tuple[str, int]:
        config: dict = (read_setup(run) or [{}])[0]
        sharded = config["cluster"]["sharding"] != "replicated"
        return config["backend"]["_target_"], config["cluster"]["processes"] if sharded else 1

    if layout(a) != layout(b):
        raise UsageError("Their arrays can't be compared, as their backends or shards differ.")


def _same_final_weights(a: Path, b: Path) -> bool:
    return _final_weights(a) == _final_weights(b) is not None


def _final_weights(run: Path) -> str | None:
    file, finished = run / "model.safetensors", read_result(run).get("status") == "finished"
    return checksum(file) if finished and file.exists() else None
