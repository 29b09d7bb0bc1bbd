"""What differs in two runs' config, code, data, versions and devices, by their records."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkeel.base.files import checksum
from trainkeel.config.keys import differences, flatten, has_role
from trainkeel.config.schema import UNNAMED
from trainkeel.run.attempts import read_attempts
from trainkeel.run.folder import read_setup
from trainkeel.run.route import last_step, read_legs


def describe_differences(a: Path, b: Path) -> str:
    lines = []
    for (title, mine), theirs in zip(_facts(a).items(), _facts(b).values(), strict=True):
        if title == "Config":  # a key that one of them lacks has its default there
            found = differences(mine, theirs)
        else:
            pairs = {key: (mine.get(key), theirs.get(key)) for key in sorted({*mine, *theirs})}
            found = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
        lines.append(f"{title}:" if found else f"{title}: the same")
        lines += [f"  {key}: {x} in A, {y} in B" for key, (x, y) in found.items()]
    return "\n".join([*lines, *_changes_on_resume("A", a), *_changes_on_resume("B", b)])


def _changes_on_resume(name: str, run: Path) -> Iterator[str]:
    """The other lines are of each run's last attempt."""
    for old, new in itertools.pairwise(read_legs(run, last_step(run))):
        keys = differences(flatten(old.config), flatten(new.config))
        changes = [f"{k}: {x} -> {y}" for k, (x, y) in keys.items() if not has_role(k, UNNAMED)]
        changes += [
            file for file in old.code if new.code.get(file, old.code[file]) != old.code[file]
        ]
        changes += ["the data"] * (old.sets != new.sets)
        if changes:
            yield f"{name} changed after step {new.start}: {', '.join(changes)}"


def _facts(run: Path) -> dict[str, dict[str, Any]]:
    setup, attempts = read_setup(run), read_attempts(run)
    assert setup
    config, data = flatten(setup[0]), flatten(setup[1]["sets"])
    del config["run.dir"]
    last = attempts[max(attempts)] if attempts else {}
    edits = run / "attempts" / f"{max(attempts, default=0)}.diff"
    checkout = {"git commit": last.get("git_commit")}
    checkout["uncommitted edits"] = checksum(edits) if edits.exists() else None
    return {
        "Config": config,
        "Code": checkout | last.get("code", {}),
        "Data": data,
        "Versions": {"python": last.get("python"), **last.get("packages", {})},
        "Devices": {key: last.get(key) for key in ("host", "processes", "devices")},
    }
