"""`run.remote`: a copy of the run folder on object storage, from which any machine can continue."""

import re
from pathlib import Path

from trainkeel.base.errors import UsageError

# A password may hold slashes, as AWS's keys do. Digits before the first one are a port.
_CREDENTIAL = re.compile(r"://[^/:,$]*:(?!\d+[/,]).*@|\?")


def refuse_credentials(url: str | None) -> None:
    if _CREDENTIAL.search(url or ""):
        raise UsageError(
            "run.remote holds a password or a query, which would be saved with the config. "
            "Give credentials in the environment instead."
        )


def fetch_records(url: str, folder: Path) -> None:
    """Gets what eval.py needs before it can choose a checkpoint. `folder` is empty, or a cache."""
    from trainkeel.remote.location import Location
    from trainkeel.remote.records import refresh

    refuse_credentials(url)
    remote = Location(url)
    with remote.reaching():
        if not remote.result():
            raise UsageError(f"{url} holds no run. Check run.remote.")
        refresh(remote, folder)
