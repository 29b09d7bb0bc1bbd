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
class Segment:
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
    segments: list[Segment]  # from there on

    @classmethod
    def unpack(cls, plain: dict[str, Any]) -> "Route":
        return cls(
            plain["folder"],
            plain["checkpoint"],
            [Segment(**segment) for segment in plain["segments"]],
        )


def last_step(folder: Path) -> int:
    """Returns how far a run has got. A running one's curves are ahead of its result.json."""
    if not ((result := read_result(folder)) and read_setup(folder)):
        raise UsageError(f"{folder} isn't a run folder on this machine. Check the path.")
    return max([result.get("step", 0), *committed_steps(folder), *read_curves(folder)])


def find_route(folder: Path, step: int, since: int) -> Route:
    """Returns the route to `step` from the nearest checkpoint that isn't after `since`."""
    if step > (end := last_step(folder)):
        raise UsageError(f"{folder} has got only to step {end}. Choose that or an earlier step.")
    segments = read_segments(folder, end)
    checkpoint = max((s for s in committed_steps(folder) if s <= since), default=0)
    route, began = Route(str(folder), checkpoint, []), segments[0].start
    if checkpoint < began:  # a branch may keep an earlier step of its parent's, as its best
        route = find_route(_parent(folder, began), min(step, began), min(since, began))
    first = max(route.checkpoint, began)
    ahead = [
        replace(segment, start=max(segment.start, first), end=min(segment.end, step))
        for segment in segments
    ]
    return replace(
        route,
        segments=route.segments + [segment for segment in ahead if segment.start < segment.end],
    )


def step_to_check_at(folder: Path, step: int, since: int) -> int:
    """Returns the step of the logged row that covers `step`, unless the settings change before."""
    segments = len(find_route(folder, step, since).segments)
    rows = (s for s, row in read_curves(folder).items() if any(k[:6] == "train/" for k in row))
    row = min((s for s in rows if s >= step), default=step)
    return row if len(find_route(folder, row, since).segments) == segments else step


def read_segments(folder: Path, end: int) -> list[Segment]:
    """A run's settings may have changed on resume. Format 1 kept only the latest."""
    setup, result = read_setup(folder), read_result(folder)
    assert setup
    latest = Segment(0, end, setup[0], setup[1]["sets"], result.get("microbatches", 1), 1, {})
    segments: list[Segment] = []
    for attempt in reversed(read_attempts(folder).values()):
        later, start = segments[0] if segments else latest, attempt.get("from_step")
        if start is None or (segments and start >= later.start):  # nothing of its work is left
            continue
        own = {key: attempt[key] for key in vars(latest) if key in attempt}
        own.setdefault("best_since", 0)
        if "config" in own:
            own["config"] = json.loads(own["config"])
        segment = replace(later, start=start, end=later.start if segments else end, **own)
        if segments and _train_alike(segment, later):
            segments[0] = replace(later, start=start, code=segment.code | later.code)
        else:
            segments.insert(0, segment)
    return segments or [latest]


def _train_alike(a: Segment, b: Segment) -> bool:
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
