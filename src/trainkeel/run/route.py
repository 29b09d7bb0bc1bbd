"""The way back to a step of a run: a checkpoint to start from, and the settings since then."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.config.keys import differences, flatten, has_role
from trainkeel.config.schema import PER_MACHINE, UNNAMED
from trainkeel.run.attempts import read_attempts
from trainkeel.run.checkpoints import committed_steps
from trainkeel.run.compare import read_curves
from trainkeel.run.folder import read_result, read_setup


@dataclass(frozen=True)
class Leg:
    """The steps after `start`, up to `end`, which were all made with the same settings."""

    start: int
    end: int
    config: dict[str, Any]
    sets: dict[str, Any]  # as in data.json
    microbatches: int
    processes: int
    code: dict[str, str]  # a checksum of each of the user's files
    best_since: int = 0  # the first step whose evaluation could be the best


@dataclass(frozen=True)
class Route:
    folder: str  # that has the checkpoint: the run's, or its parent's
    checkpoint: int  # 0 stands for the start
    legs: list[Leg]  # from there on

    @classmethod
    def unpack(cls, plain: dict[str, Any]) -> "Route":
        return cls(plain["folder"], plain["checkpoint"], [Leg(**leg) for leg in plain["legs"]])


def last_step(folder: Path) -> int:
    """How far a run has got. A running one's curves are ahead of its result.json."""
    if not ((result := read_result(folder)) and read_setup(folder)):
        raise UsageError(f"{folder} isn't a run folder on this machine. Check the path.")
    return max([result.get("step", 0), *committed_steps(folder), *read_curves(folder)])


def find_route(folder: Path, step: int, since: int) -> Route:
    """To `step`, from the nearest checkpoint that isn't after `since`."""
    if step > (end := last_step(folder)):
        raise UsageError(f"{folder} has got only to step {end}. Choose that or an earlier step.")
    legs = read_legs(folder, end)
    checkpoint = max((s for s in committed_steps(folder) if s <= since), default=0)
    route, began = Route(str(folder), checkpoint, []), legs[0].start
    if checkpoint < began:  # a branch may keep an earlier step of its parent's, as its best
        route = find_route(_parent(folder, began), min(step, began), min(since, began))
    first = max(route.checkpoint, began)
    ahead = [replace(leg, start=max(leg.start, first), end=min(leg.end, step)) for leg in legs]
    return replace(route, legs=route.legs + [leg for leg in ahead if leg.start < leg.end])


def step_to_check_at(folder: Path, step: int, since: int) -> int:
    """Returns the step of the logged row that covers `step`, unless the settings change before."""
    legs = len(find_route(folder, step, since).legs)
    rows = (s for s, row in read_curves(folder).items() if any(k[:6] == "train/" for k in row))
    row = min((s for s in rows if s >= step), default=step)
    return row if len(find_route(folder, row, since).legs) == legs else step


def read_legs(folder: Path, end: int) -> list[Leg]:
    """A run's settings may have changed on resume. Format 1 kept only the latest."""
    setup, result = read_setup(folder), read_result(folder)
    assert setup
    latest = Leg(0, end, setup[0], setup[1]["sets"], result.get("microbatches", 1), 1, {})
    legs: list[Leg] = []
    for attempt in reversed(read_attempts(folder).values()):
        later, start = legs[0] if legs else latest, attempt.get("from_step")
        if start is None or (legs and start >= later.start):  # nothing of its work is left
            continue
        own = {key: attempt[key] for key in vars(latest) if key in attempt}
        own.setdefault("best_since", 0)
        if "config" in own:
            own["config"] = json.loads(own["config"])
        leg = replace(later, start=start, end=later.start if legs else end, **own)
        if legs and _train_alike(leg, later):
            legs[0] = replace(later, start=start, code=leg.code | later.code)
        else:
            legs.insert(0, leg)
    return legs or [latest]


def _train_alike(a: Leg, b: Leg) -> bool:
    keys = differences(flatten(a.config), flatten(b.config))
    fields = ("sets", "microbatches", "processes", "best_since")
    same = all(getattr(a, name) == getattr(b, name) for name in fields)
    same &= all(b.code.get(name, digest) == digest for name, digest in a.code.items())
    return same and all(has_role(key, UNNAMED | PER_MACHINE) for key in keys)


def _parent(folder: Path, began: int) -> Path:
    parent = read_result(folder).get("parent") or {}
    if parent and read_result(Path(parent["dir"])).get("id") == parent["id"]:
        return Path(parent["dir"])
    raise UsageError(
        f"{folder} has no checkpoint that early. It began at step {began} of another run, which "
        f"is no longer in {parent.get('dir', 'a known place')}. Put it back, or take a later step."
    )
