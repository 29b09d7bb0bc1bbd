"""owner.json on the remote names the latest attempt, which alone may write there.

An object store has no lock, so a job takes the remote over, and the one before notices.
"""

import json
import platform
from pathlib import Path

from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.files import check_guards, write_atomically
from trainkeel.remote.location import Location

NAME = "owner.json"


class Owner:
    def __init__(self, remote: Location, folder: Path) -> None:
        self._remote, self._folder = remote, folder
        self._lost_to = folder / ".superseded"
        self.before = self.ours = b""  # the file as this job found it, and as it writes it

    def look(self) -> bytes:
        """Refuses a job that, as under cluster.restarts, would take back what it has just lost."""
        found = self._remote.read(NAME) or b""
        lost = self._lost_to.exists() and self._lost_to.read_bytes() == found
        if lost and self._remote.result().get("status") == "running":
            raise UsageError(
                f"Another job took this run over at {self._remote.url}, and may still be running: "
                f"{found.decode(errors='replace')}. If it has ended, delete {self._lost_to}."
            )
        return found

    def describe(self, attempt_id: str) -> bytes:
        where = {"host": platform.node(), "dir": str(self._folder)}
        return json.dumps(where | {"attempt_id": attempt_id}).encode()

    def take(self) -> None:
        self._remote.upload(NAME, self.ours)

    def check(self) -> None:
        """Comes before each write to the remote."""
        check_guards(self._folder)
        found = self._remote.read(NAME)
        if found and found not in (self.before, self.ours):
            write_atomically(self._lost_to, found)
            raise RunError(
                f"another job has continued this run at {self._remote.url}, so this one uploads "
                f"nothing more, and stops. The other is {found.decode(errors='replace')}."
            )
