"""How a run folder and its remote stand to each other, judged by the attempts that each has seen.

An attempt is known by its number and its starting time. Past the last one that both have, each
side may have gone its own way.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.remote.location import Location
from trainkeel.run import manifest
from trainkeel.run.attempts import parse_attempt, read_attempts
from trainkeel.run.folder import read_result


@dataclass(frozen=True)
class History:
    only_here: list[dict[str, Any]]  # attempts
    only_there: list[dict[str, Any]]

    @classmethod
    def of(cls, remote: Location, folder: Path) -> "History":
        ours, only_there, shared = read_attempts(folder), [], 0
        stems = (name.removesuffix(".json") for name in remote.names("attempts"))
        for number in sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True):
            theirs = parse_attempt(remote.read(f"attempts/{number}.json") or b"")
            if number in ours and ours[number].get("started") == theirs.get("started"):
                shared = number
                break
            only_there.append(theirs)
        return cls([record for number, record in ours.items() if number > shared], only_there)

    @property
    def shared_until(self) -> float:
        """The last step that is surely the same on both sides."""
        starts = [attempt.get("from_step") for attempt in (*self.only_here, *self.only_there)]
        return min((step for step in starts if step is not None), default=math.inf)

    def remote_has_more(self, remote: Location, local: dict[str, Any]) -> bool:
        """Whether it holds work that the folder, whose result.json is `local`, doesn't build on."""
        if self.only_there:
            return True
        if self.shared_until < math.inf:
            return max(remote.steps(), default=0) > self.shared_until
        # The folder may be a backup, or have been fetched, from the middle of the last attempt.
        reached = max(local.get("step", 0), local.get("checkpoint") or 0)
        return remote.result().get("step", 0) > reached

    def own_checkpoints(self, remote: Location, folder: Path) -> list[Path]:
        """Those that only the folder has, from after the two sides parted."""
        return [
            file.parent
            for file in folder.glob(f"checkpoints/*/{manifest.NAME}")
            if file.parent.name.isdecimal()
            and int(file.parent.name) > self.shared_until
            and file.read_bytes() != remote.read(file.relative_to(folder).as_posix())
        ]


def check_same_run(remote: Location, folder: Path) -> None:
    ours, theirs = read_result(folder), remote.result()
    if ours and theirs and ours.get("id") != theirs.get("id"):
        raise UsageError(
            f"{remote.url} and {folder} hold different runs. Use an empty run.dir for the remote "
            "one, or another run.remote for the local one."
        )


def check_not_moved_on(remote: Location, folder: Path) -> None:
    """For eval.py, which mustn't put another machine's checkpoints among the folder's own."""
    check_same_run(remote, folder)
    if read_attempts(folder) and History.of(remote, folder).only_there:
        raise UsageError(
            f"The run has gone on at {remote.url} since it was in {folder}. To evaluate that, "
            "give run.remote and no run.dir."
        )
