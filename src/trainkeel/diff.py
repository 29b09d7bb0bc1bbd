"""trainkeel diff A B: compares the runs' records, and finds the first step at which they differ.

The curves give a range of steps, and replays narrow it.
"""

import argparse
import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkeel.base import trace
from trainkeel.base.errors import FINISHED, UsageError
from trainkeel.base.files import checksum
from trainkeel.base.secrecy import printable
from trainkeel.config.keys import differences, flatten, has_role
from trainkeel.config.schema import UNNAMED
from trainkeel.launch.launcher import LAUNCH
from trainkeel.replay import replay_job
from trainkeel.rewind.replay import read_segments
from trainkeel.run import compare
from trainkeel.run.attempts import read_attempts
from trainkeel.run.compare import Difference, Trace
from trainkeel.run.folder import read_result, read_setup

SAME, DIFFERENT = 0, 1
MOST_ARRAYS_NAMED = 6


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "trainkeel diff",
        description="Shows how two runs were set up differently, and the first step at which they "
        "differ. Exits with 0 if their results are the same, and with 1 if not.",
    )
    parser.add_argument("runs", type=Path, nargs=2, metavar="DIR", help="run folders A and B")
    a, b = (run.expanduser().absolute() for run in parser.parse_args(args).runs)
    ends = _last_whole_step(a), _last_whole_step(b)
    print(printable(f"A: {a}\nB: {b}\n\n{_describe_differences(a, b)}\n"), flush=True)
    verdict = _describe_divergence(a, b, ends)
    print(printable(verdict or f"The runs are the same, up to their end at step {ends[0]}."))
    return DIFFERENT if verdict else SAME


def _last_whole_step(run: Path) -> int:
    end = read_segments(run)[-1].end
    failed_in_it = read_result(run)["status"] == "failed" and end not in compare.read_curves(run)
    return max(0, end - failed_in_it)


def _describe_differences(a: Path, b: Path) -> str:
    lines = []
    for (title, mine), theirs in zip(_setup(a).items(), _setup(b).values(), strict=True):
        if title == "Config":  # a key that one of them lacks has its default there
            found = differences(mine, theirs)
        else:
            pairs = {key: (mine.get(key), theirs.get(key)) for key in sorted({*mine, *theirs})}
            found = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
        lines.append(f"{title}:" if found else f"{title}: the same")
        lines += [f"  {key}: {x} in A, {y} in B" for key, (x, y) in found.items()]
    return "\n".join([*lines, *_changes_on_resume("A", a), *_changes_on_resume("B", b)])


def _changes_on_resume(name: str, run: Path) -> Iterator[str]:
    """Yields a line for each change, since the other lines describe only the last attempt."""
    for old, new in itertools.pairwise(read_segments(run)):
        keys = differences(flatten(old.config), flatten(new.config))
        changes = [f"{k}: {x} -> {y}" for k, (x, y) in keys.items() if not has_role(k, UNNAMED)]
        changes += [file for file, code in old.code.items() if new.code.get(file, code) != code]
        changes += ["the data"] * (old.sets != new.sets)
        if changes:
            yield f"{name} changed after step {new.start}: {', '.join(changes)}"


def _setup(run: Path) -> dict[str, dict[str, Any]]:
    setup, attempts = read_setup(run), read_attempts(run)
    assert setup
    config, data = flatten(setup[0]), flatten(setup[1]["sets"])
    del config["run.dir"]
    last = attempts[max(attempts)] if attempts else {}
    edits = run / "attempts" / f"{max(attempts, default=0)}.diff"
    checkout = {"git commit": last.get("git_commit")}
    if last.get("trainkeel_commit") != last.get("git_commit"):  # as in a fork
        checkout["trainkeel commit"] = last.get("trainkeel_commit")
    checkout["uncommitted edits"] = checksum(edits) if edits.exists() else None
    return {
        "Config": config,
        "Code": checkout | last.get("code", {}),
        "Data": data,
        "Versions": {"python": last.get("python"), **last.get("packages", {})},
        "Devices": {key: last.get(key) for key in ("host", "processes", "devices")},
    }


def _describe_divergence(a: Path, b: Path, ends: tuple[int, int]) -> str | None:
    """Says where the runs first differ, or returns None if they are the same."""
    theirs = compare.read_curves(b)
    mine = compare.shared(compare.read_curves(a), theirs)
    logged = compare.first_in_curves(mine, theirs)
    weights = _final_weights(a), _final_weights(b)
    if not logged and ends[0] == ends[1] and all(weights) and weights[0] == weights[1]:
        return None
    until = logged.step if logged else min(ends)
    agreed = max((step for step in mine if step < until), default=0)
    try:
        found = (until and _first_in_replays(a, b, agreed, until)) or logged
    except UsageError as reason:
        if not logged and ends[0] == ends[1] and not any(weights):
            return f"The curves are the same, but the weights couldn't be compared. {reason}"
        step = until if logged or ends[0] == ends[1] else until + 1
        what = logged.what if logged else "their last weights differ"
        return (
            f"The records first differ at step {step}: {what}.\nThey agree at step {agreed}, and "
            f"that range couldn't be narrowed. {reason}"
        )
    if not found and ends[0] != ends[1]:
        found = Difference(until + 1, f"A has got to step {ends[0]}, and B to step {ends[1]}")
    if not found and all(weights):
        found = Difference(until, "model.safetensors differs, though the replays agree")
    return f"The runs first differ at step {found.step}: {found.what}." if found else None


def _first_in_replays(a: Path, b: Path, since: int, until: int) -> Difference | None:
    """Weights can differ before the curves show it, so this goes back until they agree."""
    if _layout(a) != _layout(b):
        raise UsageError("Their arrays can't be compared, as their backends or shards differ.")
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
        folder, output = Path(name), Path(name) / "found.json"
        job = replay_job(run, folder / "run", since, until, step=None, output=str(output))
        env = os.environ | job.environment() | {trace.VARIABLE: name}
        done = subprocess.run(LAUNCH, env=env, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL)
        if done.returncode != FINISHED:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise UsageError(f"{run} can't be replayed: {last_line.removeprefix('Error: ')}")
        if mismatch := json.loads(output.read_bytes())["departure"]:
            raise UsageError(f"A replay doesn't reproduce {run}: {mismatch}")
        return compare.read_trace(folder)


def _layout(run: Path) -> tuple[str, int]:
    config = read_segments(run)[-1].config
    sharded = config["cluster"]["sharding"] != "replicated"
    return config["backend"]["_target_"], config["cluster"]["processes"] if sharded else 1


def _final_weights(run: Path) -> str | None:
    file, finished = run / "model.safetensors", read_result(run).get("status") == "finished"
    return checksum(file) if finished and file.exists() else None
